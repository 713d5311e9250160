"""All that the audit takes from one binary file, in one reading."""

from __future__ import annotations

import os
import re
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from imgprobe.binaries import elf, fatbin
from imgprobe.binaries.elf import ByteSource, Corrupt, Elf, Linkage
from imgprobe.binaries.fatbin import Fatbin

_GLOBAL = 1
_LOADABLE = (2, 3)
_AARCH64 = 183
_JEMALLOC_REFUSES = b"<jemalloc>: Unsupported system page size"
# On Arm, `mov w0, #30` asks sysconf for the page size.
_ASKS_PAGE_SIZE = struct.pack("<I", 0x528003C0)
# Opening every file to look at it would take longest of all. These are never binaries.
_PLAIN = re.compile(r"\.(py[ci]?|h(h|pp)?|cuh|inl|tcc|txt|json|md|rst|cmake|gz|p[ml]|mo|a|o|debug)$")


@dataclass
class Binary:
    machine: int
    fatbins: list[Fatbin]
    linkage: Linkage | None = None
    undefined: list[bytes] = field(default_factory=list)
    defined: array[int] = field(default_factory=lambda: array("q"))
    """Hashes of the names, since a venv has about a million."""
    jemalloc_page: int | None = None
    """The largest page that its jemalloc accepts, if it is for Arm and has one."""


def may_be_binary(name: str) -> bool:
    return not _PLAIN.search(name, max(len(name) - 8, 0))


def is_binary(head: bytes) -> bool:
    return elf.is_supported(head) or head.startswith(fatbin.MAGIC)


def must_be_binary(name: str) -> bool:
    """Some files named like libraries are linker scripts, but Python's extensions and device code never are."""
    return name.endswith((".cubin", ".fatbin", ".abi3.so")) or (".cpython-" in name and name.endswith(".so"))


def parse(source: ByteSource, linking: bool) -> Binary:
    if source.read(0, min(source.size, 8)) == fatbin.MAGIC:
        return Binary(elf.EM_CUDA, fatbin.scan(source, None))
    file = Elf(source)
    binary = Binary(file.machine, fatbin.scan(source, file))
    if file.machine == _AARCH64 and not binary.fatbins:
        binary.jemalloc_page = _jemalloc_page(file)
    if linking and file.type in _LOADABLE and file.machine != elf.EM_CUDA:
        binary.linkage = file.linkage()
        for name, binding, section, _, _ in file.symbols(dynamic=True):
            if section:
                binary.defined.append(hash(name))
            elif binding == _GLOBAL:
                binary.undefined.append(name)
    return binary


def _jemalloc_page(file: Elf) -> int | None:
    """jemalloc asks for the page size, tests the answer for -1, and compares it with the size that it was built for."""
    if not any(_occurrences(file, ".rodata", _JEMALLOC_REFUSES)):
        return None
    sizes = []
    for following in _occurrences(file, ".text", _ASKS_PAGE_SIZE):
        instructions = [word for (word,) in struct.iter_unpack("<I", following[: len(following) // 4 * 4])]
        # These are `cmn xN, #1` and `cmp xN, #PAGES, lsl #12`.
        if any(word & 0xFFFFFC1F == 0xB100041F for word in instructions):
            sizes += [(word >> 10 & 0xFFF) << 12 for word in instructions if word & 0xFFC0001F == 0xF140001F]
    return max(sizes, default=None)


def _occurrences(file: Elf, section: str, wanted: bytes, length: int = 96) -> Iterator[bytes]:
    """Gives that many bytes from each place in the section where the wanted ones begin."""
    step = 2**24
    for contents in (file.contents(each) for each in file.sections if each.name == section):
        for start in range(0, contents.size, step):
            part = contents.read(start, min(step + length, contents.size - start))
            yield from (part[each.start() : each.start() + length] for each in re.finditer(re.escape(wanted), part))


def read(path: str, name: str, linking: bool) -> Binary | None:
    """None if it is not one. Raises OSError or Corrupt."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        head = os.pread(descriptor, 8, 0)
        if is_binary(head):
            return parse(ByteSource.of_file(descriptor), linking)
        if must_be_binary(name) and not head.startswith(elf.MAGIC):
            raise Corrupt("it does not begin as a library does")
        return None
    finally:
        os.close(descriptor)
