"""The little of 64-bit ELF that the probes read: a cubin's architecture, and a library's named strings."""

from __future__ import annotations

import mmap
import re
import struct

from imgprobe.gpus import Gpu
from imgprobe.steps import StepFailed

_EM_CUDA = 190
_SHT_SYMTAB = 2


def check_cubin(cubin: bytes, gpu: Gpu) -> None:
    """Raise unless this is device code for the GPU. A compiler's exit status alone does not show that."""
    if len(cubin) < 64 or cubin[:4] != b"\x7fELF" or struct.unpack_from("<H", cubin, 18)[0] != _EM_CUDA:
        raise StepFailed("the compiler's output is not a cubin")
    (flags,) = struct.unpack_from("<I", cubin, 48)
    capability = (flags if cubin[8] < 8 else flags >> 8) & 0xFF  # the field moved in ABI version 8
    if capability != gpu.capability:
        raise StepFailed(f"the compiler's output is for sm_{capability}, not {gpu.sm}")


def strings(path: str, prefix: str) -> dict[str, str]:
    """The C strings whose symbols contain the prefix, by the rest of their names. Empty if the file is stripped."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        (table,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
        # Each is (type, address, offset, size, link).
        sections = [struct.unpack_from("<4xI8xQQQI", data, table + 64 * index) for index in range(count)]
        pattern = re.compile(re.escape(prefix.encode()) + rb"([a-z0-9_]+)")
        found = {}
        for _, _, offset, size, link in (section for section in sections if section[0] == _SHT_SYMTAB):
            names = data[sections[link][2] : sections[link][2] + sections[link][3]]
            for name, index, address, length in struct.iter_unpack("<I2xHQQ", data[offset : offset + size]):
                if length and index < count and (match := pattern.search(names, name, names.index(0, name))):
                    start = address - sections[index][1] + sections[index][2]
                    found[match[1].decode()] = data[start : start + length].rstrip(b"\0").decode()
        return found
