"""Finds the device code in a file. The layout was read from the output of nvcc 12.9 and 13."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from imgprobe.binaries import compression
from imgprobe.binaries.elf import EM_CUDA, ByteSource, Corrupt, Elf
from imgprobe.versions import Version

MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
# The CUDA runtime registers all of the first as the library loads. The library itself picks among the others.
# __nv_relfatbin is left out: it contains code that was linked into the first, and never loads.
REGISTERED = ".nv_fatbin"
_DATA = (".rodata", ".lrodata", ".ldata", ".data", ".cask_resource")

_PTX, _CUBIN = 1, 2
_SPECIFIC, _FAMILY, _LZ4, _ZSTD = 0x100000, 0x200000, 0x2000, 0x8000
_ENTRY = "<H2xIQI4xHHI8xQ8xQ"
_CHUNK = 2**18
# A file with no kernel compiles to a few kilobytes for each architecture.
_LARGEST_EMPTY = 2**16
# A kernel that only returns or traps has 256 or 384 bytes of code.
_LARGEST_STUB = 384
_LARGEST_COMPARED = 2**22


class Code(NamedTuple):
    ptx: bool
    capability: int
    variant: str
    """`a` for one architecture, `f` for its family, or empty."""
    isa: Version = ()

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.capability}{self.variant}"


class Stub(NamedTuple):
    """A kernel whose body was compiled away for one GPU, and not for an earlier one of its generation."""

    kernel: str
    code: Code
    size: int
    full_code: Code
    full_size: int


@dataclass(frozen=True)
class Fatbin:
    registered: bool
    codes: tuple[Code, ...]
    empty: bool = False
    """It is known to contain no function."""
    stubs: tuple[Stub, ...] = ()


def scan(source: ByteSource, elf: Elf | None) -> list[Fatbin]:
    """`elf` is None for a file that is fatbins and nothing else."""
    if not elf:
        return list(_back_to_back(source, registered=False))
    if elf.machine == EM_CUDA:
        return [Fatbin(False, (of_cubin(elf),), not _has_functions(elf))]
    sections = [section for section in elf.sections if section.name in (REGISTERED, *_DATA)]
    if sum(elf.contents(section).size for section in sections) > source.size:
        raise Corrupt("its sections overlap")
    found: list[Fatbin] = []
    for section in sections:
        contents = elf.contents(section)
        found += _back_to_back(contents, registered=True) if section.name == REGISTERED else _search(contents)
    return found


def of_cubin(elf: Elf) -> Code:
    if elf.abi_version < 8:
        return Code(False, elf.flags & 0xFF, "a" if elf.flags & 0x800 else "")
    specific = bool(elf.flags & 0x8)
    for section in (each for each in elf.sections if each.name == ".nv.compat"):
        # From CUDA 13 it is attribute 9 here. Each record is a format, an attribute, and a value or a length.
        table, offset = elf.contents(section), 0
        while offset + 4 <= min(table.size, _LARGEST_EMPTY):
            form, attribute, value = table.unpack("<BBH", offset)
            specific |= attribute == 9 and form != 4 and bool(value)
            offset += 4 + value * (form == 4)
    return Code(False, elf.flags >> 8 & 0xFF, "a" if specific else "")


def _back_to_back(source: ByteSource, registered: bool) -> Iterator[Fatbin]:
    offset = 0
    while offset < source.size:
        head = source.read(offset, min(source.size - offset, 4096))
        if padding := len(head) - len(head.lstrip(b"\0")):
            offset += padding
            continue
        if not head.startswith(MAGIC):
            raise Corrupt(f"there is no fatbin where one should begin, {offset} bytes into its device code")
        entries = list(_entries(source, offset))
        offset += 16 + source.unpack("<Q", offset + 8)[0]
        yield from _fatbin(source, entries, registered)


def _search(source: ByteSource) -> Iterator[Fatbin]:
    """The magic number can occur by chance, so only what has a fatbin's whole structure counts."""
    base = 0
    while base + len(MAGIC) <= source.size:
        chunk = source.read(base, min(source.size - base, _CHUNK))
        at = 0
        while (hit := chunk.find(MAGIC, at)) >= 0:
            entries: list[_Entry] = []
            try:
                entries.extend(_entries(source, base + hit))
                yield from _fatbin(source, entries, registered=False)
            except Corrupt:
                pass
            at = entries[-1].start + entries[-1].size - base if entries else hit + len(MAGIC)
        base += max(at, len(chunk) - len(MAGIC) + 1)


class _Entry(NamedTuple):
    code: Code | None
    """None for what never loads, such as LTO IR."""
    start: int
    size: int
    flags: int
    packed_size: int
    unpacked_size: int


def _entries(source: ByteSource, start: int) -> Iterator[_Entry]:
    (total,) = source.unpack("<Q", start + 8)
    offset, end = start + 16, start + 16 + total
    source.require(offset, total)
    while offset < end:
        kind, header, size, packed, minor, major, capability, flags, unpacked = source.unpack(_ENTRY, offset)
        if not 64 <= header <= 2**16 or offset + header + size > end or (kind in (_PTX, _CUBIN) and capability > 999):
            raise Corrupt(f"a fatbin entry is not valid, {offset} bytes into its device code")
        if flags & _SPECIFIC:
            variant = "a"
        elif flags & _FAMILY:
            variant = "f"
        else:
            variant = ""
        code = Code(kind == _PTX, capability, variant, (major, minor) if kind == _PTX else ())
        yield _Entry(code if kind in (_PTX, _CUBIN) else None, offset + header, size, flags, packed, unpacked)
        offset += header + size


def _fatbin(source: ByteSource, entries: list[_Entry], registered: bool) -> Iterator[Fatbin]:
    if codes := tuple(entry.code for entry in entries if entry.code):
        # Only registered ones are looked into. A compiler makes those of every file, and a library has the rest,
        # by the thousand, on purpose.
        small = registered and all(max(entry.size, entry.unpacked_size) <= _LARGEST_EMPTY for entry in entries)
        empty = small and all(_is_empty(source, entry) for entry in entries if entry.code)
        yield Fatbin(registered, codes, empty, tuple(_stubs(source, entries)) if registered else ())


def _stubs(source: ByteSource, entries: list[_Entry]) -> Iterator[Stub]:
    cubins = [(each.code, each) for each in entries if each.code and not each.code.ptx and each.code.capability >= 100]
    for (full_code, full), (code, entry) in itertools.permutations(cubins, 2):
        comparable = code.capability // 10 == full_code.capability // 10 and code.variant == full_code.variant
        # Only a cubin that is smaller than the earlier GPU's is worth unpacking.
        smaller = max(entry.size, entry.unpacked_size) < max(full.size, full.unpacked_size) <= _LARGEST_COMPARED
        if comparable and smaller and code.capability > full_code.capability:
            with contextlib.suppress(Corrupt):
                full_sizes = _kernel_sizes(source, full)
                for kernel, size in _kernel_sizes(source, entry).items():
                    if size <= _LARGEST_STUB and full_sizes.get(kernel, 0) >= 3 * size:
                        yield Stub(kernel, code, size, full_code, full_sizes[kernel])


def _kernel_sizes(source: ByteSource, entry: _Entry) -> dict[str, int]:
    sections = Elf(ByteSource.of_bytes(_unpacked(source, entry))).sections
    return {each.name.removeprefix(".text."): each.size for each in sections if each.name.startswith(".text.")}


def _unpacked(source: ByteSource, entry: _Entry) -> bytes:
    data = source.read(entry.start, entry.size)
    if entry.flags & (_LZ4 | _ZSTD):
        unpack = compression.lz4 if entry.flags & _LZ4 else compression.zstd
        return unpack(data[: entry.packed_size], entry.unpacked_size)
    return data


def _is_empty(source: ByteSource, entry: _Entry) -> bool:
    try:
        data = _unpacked(source, entry)
        if entry.code and entry.code.ptx:
            return b".target" in data and b".entry" not in data and b".func" not in data
        return not _has_functions(Elf(ByteSource.of_bytes(data)))
    except Corrupt:
        return False


def _has_functions(cubin: Elf) -> bool:
    return any(section.name.startswith(".text.") for section in cubin.sections)
