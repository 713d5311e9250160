"""Finds a library as the audited system's own dynamic loader would, without running it."""

from __future__ import annotations

import fnmatch
import posixpath
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from imgprobe.audit.survey import Library, Survey

_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_DEFAULT = ("/lib/x86_64-linux-gnu", "/lib/aarch64-linux-gnu", "/lib64", "/usr/lib64", "/lib", "/usr/lib")


class Loader:
    def __init__(self, survey: Survey, env: Mapping[str, str]) -> None:
        self._survey = survey
        self._tree = survey.tree
        self.library_path = [x for x in re.split(r"[:;]", env.get("LD_LIBRARY_PATH", "")) if x.startswith("/")]
        self._found: dict[tuple[str, int], Library | None] = {}

    @cached_property
    def configured(self) -> list[str]:
        """The folders of ld.so.conf. NVIDIA's runtime makes the cache again from them as a container starts."""
        return list(self._conf("/etc/ld.so.conf", 0))

    def _conf(self, path: str, depth: int) -> Iterator[str]:
        if depth >= 3:
            return
        for line in self._tree.text(path).splitlines():
            words = line.partition("#")[0].split()
            if words[:1] == ["include"]:
                for pattern in (posixpath.join(posixpath.dirname(path), word) for word in words[1:]):
                    folder, name = posixpath.split(pattern)
                    for match in fnmatch.filter(self._tree.names(folder), name):
                        yield from self._conf(f"{folder}/{match}", depth + 1)
            elif words and words[0].startswith("/"):
                yield words[0]

    @property
    def search_path(self) -> list[str]:
        """Lists the folders that dlopen searches for a name with no slash, in order."""
        return list(dict.fromkeys([*self.library_path, *self.configured, *_DEFAULT]))

    @cached_property
    def _cache(self) -> dict[str, list[str]]:
        data = self._tree.read("/etc/ld.so.cache")
        data = data[data.find(_CACHE_MAGIC) :] if _CACHE_MAGIC in data else b""
        table = data[48 : 48 + 24 * int.from_bytes(data[20:24], "little")]
        found: dict[str, list[str]] = {}
        for offsets in struct.iter_unpack("<4xII12x", table[: len(table) // 24 * 24]):
            name, path = (data[at : at + 4096].partition(b"\0")[0].decode(errors="replace") for at in offsets)
            found.setdefault(name, []).append(path)
        return found

    def names(self) -> list[str]:
        """Every library that a bare dlopen could find."""
        return sorted({*self._cache, *(name for folder in self.search_path for name in self._tree.names(folder))})

    def rpath(self, library: Library) -> list[str]:
        """It serves what the library loads too. A RUNPATH does not, and switches it off."""
        linkage = library.binary.linkage
        return _expanded(linkage.rpath, library) if linkage and not linkage.runpath else []

    def find(self, name: str, requester: Library, inherited: Sequence[str] = ()) -> Library | None:
        runpath = _expanded(requester.binary.linkage.runpath, requester) if requester.binary.linkage else []
        folders = [*([] if runpath else [*self.rpath(requester), *inherited]), *self.library_path, *runpath]
        paths = [*(f"{x}/{name}" for x in folders), *self._cache.get(name, ()), *(f"{x}/{name}" for x in _DEFAULT)]
        machine = requester.binary.machine
        for path in _expanded([name], requester) if "/" in name else paths:
            if (path, machine) not in self._found:
                binary = self._survey.binary(path)
                self._found[path, machine] = (
                    Library(path, binary, None) if binary and binary.machine == machine else None
                )
            if found := self._found[path, machine]:
                return found
        return None


def _expanded(folders: Sequence[str], library: Library) -> list[str]:
    origin = posixpath.dirname(library.path)
    expanded = (folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for folder in folders)
    return [folder for folder in expanded if folder.startswith("/")]
