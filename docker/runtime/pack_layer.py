"""Turns a folder into an image's layer: a compressed tar archive, whose bytes depend on nothing but the files.

Run as a program, it prints what installed wheels depend on besides their lock.
"""

import ctypes
import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator

# Each piece of the archive is compressed by itself. Both formats allow that, and it keeps the memory small.
PIECE = 4 * 2**20
REPORT = "imgtool-packed "


def entries(folder: str, name: str = "") -> Iterator[tuple[str, str, os.stat_result]]:
    for entry in sorted(os.scandir(folder), key=lambda each: each.name):
        yield name + entry.name, entry.path, entry.stat(follow_symlinks=False)
        if entry.is_dir(follow_symlinks=False):
            yield from entries(entry.path, f"{name}{entry.name}/")


def archive(folder: str, time: int, last_blocks: int) -> Iterator[memoryview]:
    """Yield the archive in pieces, each of which is good until the next. tarfile's own writer takes twice as long."""
    buffer, used = memoryview(bytearray(PIECE + 2**16)), 0
    first_names: dict[int, str] = {}
    for name, path, status in entries(folder):
        member = tarfile.TarInfo(name)
        member.mode, member.mtime = stat.S_IMODE(status.st_mode), time
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif (first := first_names.setdefault(status.st_ino, name)) != name:
            member.type, member.linkname = tarfile.LNKTYPE, first
        else:
            member.size = status.st_size
        # The zeros fill the last block of the file before.
        header = bytes(-used % tarfile.BLOCKSIZE) + member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
        buffer[used : used + len(header)] = header
        used += len(header)
        if used >= PIECE:
            yield buffer[:used]
            used = 0
        if member.size:
            with open(path, "rb", buffering=0) as file:
                while count := file.readinto(buffer[used:PIECE]):
                    used += count
                    if used == PIECE:
                        yield buffer[:used]
                        used = 0
    yield memoryview(bytes(buffer[:used]) + bytes(-used % tarfile.BLOCKSIZE + last_blocks * tarfile.BLOCKSIZE))


def _for_c(piece: memoryview) -> object:
    return bytes(piece) if piece.readonly else (ctypes.c_char * len(piece)).from_buffer(piece)


def zstd() -> Callable[[memoryview], bytes | memoryview]:
    """dpkg and g++ both need this library, so every base has it."""
    library, size, pointer = ctypes.CDLL("libzstd.so.1"), ctypes.c_size_t, ctypes.c_void_p
    library.ZSTD_createCCtx.restype, library.ZSTD_compressCCtx.restype = pointer, ctypes.c_ssize_t
    library.ZSTD_compressCCtx.argtypes = [pointer, pointer, size, pointer, size, ctypes.c_int]
    context, out = library.ZSTD_createCCtx(), ctypes.create_string_buffer(2 * PIECE)

    def compress(piece: memoryview) -> memoryview:
        if (count := library.ZSTD_compressCCtx(context, out, len(out), _for_c(piece), len(piece), 1)) < 0:
            sys.exit(f"zstd failed with the error {-count}.")
        return memoryview(out)[:count]

    return compress


def libdeflate() -> ctypes.CDLL | None:
    """Not every base's apt has it."""
    try:
        return ctypes.CDLL("libdeflate.so.0")
    except OSError:
        return None


def gzip() -> Callable[[memoryview], bytes | memoryview]:
    if not (library := libdeflate()):
        return lambda piece: (compressor := zlib.compressobj(1, wbits=31)).compress(piece) + compressor.flush()
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    library.libdeflate_alloc_compressor.restype, library.libdeflate_gzip_compress.restype = pointer, size
    library.libdeflate_gzip_compress.argtypes = [pointer, pointer, size, pointer, size]
    context, out = library.libdeflate_alloc_compressor(1), ctypes.create_string_buffer(2 * PIECE)

    def compress(piece: memoryview) -> memoryview:
        if not (count := library.libdeflate_gzip_compress(context, _for_c(piece), len(piece), out, len(out))):
            sys.exit("libdeflate failed.")
        return memoryview(out)[:count]

    return compress


def pack(folder: str, compression: str, time: int) -> None:
    """Replace the folder with the file FOLDER.layer, and print its digests."""
    compress = zstd() if compression == "zstd" else gzip()
    plain, packed = hashlib.sha256(), hashlib.sha256()
    with open(f"{folder}.layer", "wb") as file:
        # A pull leaves out a blob whose archive Docker has unpacked, even from another compression, so they differ.
        for piece in archive(folder, time, 2 if compression == "zstd" else 3):
            plain.update(piece)
            packed.update(compressed := compress(piece))
            file.write(compressed)
        made = {"digest": f"sha256:{packed.hexdigest()}", "diff_id": f"sha256:{plain.hexdigest()}", "size": file.tell()}
    shutil.rmtree(folder)
    print(REPORT + json.dumps(made))


if __name__ == "__main__":
    settings = sorted(each for each in os.environ.items() if each[0].startswith(("PYTHON", "SOURCE_DATE_EPOCH")))
    system = [os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"), subprocess.check_output(["uv", "--version"])]
    print(REPORT + json.dumps(repr([sys.version_info, sys.implementation.name, sys.abiflags, system, settings])))
