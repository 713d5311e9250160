"""Unpacks a small fatbin entry, to tell whether it has kernels and how large they are. Failure raises Corrupt."""

from __future__ import annotations

import ctypes
import functools

from imgprobe.binaries.elf import Corrupt


def lz4(data: bytes, size: int) -> bytes:
    """The block format. The standard library has none, and imgprobe can install nothing."""
    out, at = bytearray(), 0

    def length(nibble: int) -> int:
        nonlocal at
        total, more = nibble, nibble == 15
        while more:
            total, more, at = total + data[at], data[at] == 255, at + 1
        return total

    try:
        while len(out) < size:
            token, at = data[at], at + 1
            literals = length(token >> 4)
            out += data[at : at + literals]
            at += literals
            if at >= len(data):
                break
            distance, at = data[at] | data[at + 1] << 8, at + 2
            count = length(token & 15) + 4
            if not 0 < distance <= len(out) or len(out) + count > size:
                raise IndexError
            start = len(out) - distance
            out += (out[start : start + count] * (count // distance + 1))[:count]
    except IndexError:
        raise Corrupt("its LZ4 data is not valid") from None
    return bytes(out)


def zstd(data: bytes, size: int) -> bytes:
    """Through the system's library, which apt and dnf both depend on."""
    library, out = _libzstd(), ctypes.create_string_buffer(size)
    if not library or library.ZSTD_decompress(out, size, data, len(data)) != size:
        raise Corrupt("its zstd data cannot be unpacked")
    return out.raw


@functools.cache
def _libzstd() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libzstd.so.1")
    except OSError:
        return None
    library.ZSTD_decompress.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t]
    library.ZSTD_decompress.restype = ctypes.c_size_t
    return library
