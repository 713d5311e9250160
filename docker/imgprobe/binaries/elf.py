"""Reads 64-bit little-endian ELF files that may be truncated, corrupt or hostile. No size in a file is trusted."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAGIC = b"\x7fELF"
EM_CUDA = 190
MACHINES = {62: "x86-64", 183: "aarch64", 21: "ppc64"}
# The largest in use is libtorch_cpu's table of names, of some tens of megabytes.
LARGEST_TABLE = 2**29

_SYMTAB, _DYNAMIC, _NOBITS, _DYNSYM, _VERDEF, _VERNEED = 2, 6, 8, 11, 0x6FFFFFFD, 0x6FFFFFFE
_LONGEST_NAME = 2**16


class Corrupt(Exception):
    pass


class ByteSource:
    """Bytes by offset, from a file or from memory."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self.size = size

    @classmethod
    def of_file(cls, descriptor: int) -> ByteSource:
        return cls(lambda offset, count: os.pread(descriptor, count, offset), os.fstat(descriptor).st_size)

    @classmethod
    def of_bytes(cls, data: bytes) -> ByteSource:
        return cls(lambda offset, count: data[offset : offset + count], len(data))

    def part(self, offset: int, size: int) -> ByteSource:
        self.require(offset, size)
        return ByteSource(lambda start, count: self._read(offset + start, count), size)

    def require(self, offset: int, count: int) -> None:
        if offset + count > self.size:
            raise Corrupt(f"it refers to {count} bytes at {offset}, and has only {self.size}")

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        if count > LARGEST_TABLE:
            raise Corrupt(f"a table of {count} bytes is over the limit of {LARGEST_TABLE}")
        data = self._read(offset, count)
        if len(data) != count:
            raise Corrupt("it became shorter while it was read")
        return data

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))


class Section(NamedTuple):
    name: str
    type: int
    address: int
    offset: int
    size: int
    link: int
    info: int


@dataclass
class Linkage:
    """What the dynamic loader reads."""

    soname: str | None = None
    needed: list[str] = field(default_factory=list)
    rpath: list[str] = field(default_factory=list)
    runpath: list[str] = field(default_factory=list)
    version_needs: list[tuple[str, str]] = field(default_factory=list)
    """A library, and a version of it such as GLIBC_2.28."""
    versions: set[str] = field(default_factory=set)


def is_supported(head: bytes) -> bool:
    """Other kinds of ELF exist, and no GPU library is one."""
    return head.startswith(MAGIC) and head[4:6] not in (b"\1\1", b"\1\2", b"\2\2")


class Elf:
    def __init__(self, source: ByteSource) -> None:
        self.source = source
        ident, self.type, self.machine, table, self.flags, entry_size, count, names = source.unpack(
            "<16sHH20xQI6xHHH", 0
        )
        if ident[:6] != MAGIC + b"\2\1":
            raise Corrupt("its ELF header is not valid")
        self.abi_version: int = ident[8]
        self.sections = self._sections(table, entry_size, count, names) if table else []

    def _sections(self, table: int, entry_size: int, count: int, names: int) -> list[Section]:
        if entry_size != 64:
            raise Corrupt(f"its section headers are {entry_size} bytes long")
        # With very many sections, the real numbers are in the first one.
        many, link = self.source.unpack("<32xQI", table)
        rows = list(struct.iter_unpack("<II8xQQQII16x", self.source.read(table, 64 * (count or many))))
        index = link if names == 0xFFFF else names
        if index >= len(rows):
            raise Corrupt("its table of section names does not exist")
        strings = self.source.read(rows[index][3], rows[index][4])
        return [Section(_name(strings, row[0]).decode(errors="replace"), *row[1:]) for row in rows]

    def contents(self, section: Section) -> ByteSource:
        return self.source.part(*((0, 0) if section.type == _NOBITS else (section.offset, section.size)))

    def _table(self, type: int) -> tuple[bytes, bytes, int]:
        """The section of that type, the strings that it refers to, and its count. All empty if there is none."""
        section = next((each for each in self.sections if each.type == type), None)
        if not section:
            return b"", b"", 0
        if section.link >= len(self.sections):
            raise Corrupt(f"{section.name} refers to a section that does not exist")
        strings = self.sections[section.link]
        read = self.source.read
        return read(section.offset, section.size), read(strings.offset, strings.size), section.info

    def symbols(self, dynamic: bool) -> Iterator[tuple[bytes, int, int, int, int]]:
        """Each is a name, a binding, a section's index (0 if undefined), an address and a size."""
        table, strings, _ = self._table(_DYNSYM if dynamic else _SYMTAB)
        for name, info, index, address, size in struct.iter_unpack("<IBxHQQ", table[: len(table) // 24 * 24]):
            yield _name(strings, name), info >> 4, index, address, size

    def linkage(self) -> Linkage:
        found = Linkage()
        table, strings, _ = self._table(_DYNAMIC)

        def text(offset: int) -> str:
            return os.fsdecode(_name(strings, offset))

        for tag, value in struct.iter_unpack("<qQ", table[: len(table) // 16 * 16]):
            if tag == 0:
                break
            if tag == 1:
                found.needed.append(text(value))
            elif tag == 14:
                found.soname = text(value)
            elif tag in (15, 29):
                (found.rpath if tag == 15 else found.runpath).extend(filter(None, text(value).split(":")))

        table, strings, count = self._table(_VERNEED)
        needs = ByteSource.of_bytes(table)
        for start, (versions, library, first, _) in _chain(needs, 0, count, "<2xHIII"):
            for _, (flags, name, _) in _chain(needs, start + first, versions, "<4xH2xII"):
                if not flags & 2:  # not weak
                    found.version_needs.append((text(library), text(name)))
            if len(found.version_needs) > len(table):
                raise Corrupt("its version needs overlap")
        table, strings, count = self._table(_VERDEF)
        definitions = ByteSource.of_bytes(table)
        for start, (first, _) in _chain(definitions, 0, count, "<12xII"):
            found.versions.add(text(definitions.unpack("<I", start + first)[0]))
        return found


def _name(strings: bytes, offset: int) -> bytes:
    end = strings.find(0, offset, offset + _LONGEST_NAME) if offset < len(strings) else -1
    if end < 0:
        raise Corrupt("a name lies outside its table")
    return strings[offset:end]


def _chain(source: ByteSource, offset: int, count: int, layout: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Records whose last field is the distance to the next."""
    for _ in range(count):
        record = source.unpack(layout, offset)
        yield offset, record
        if not record[-1]:
            return
        offset += record[-1]
