"""Reads an archive as Docker sends it, keeping none of it."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def read_tar(chunks: Iterable[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=_Stream(iter(chunks)), mode="r|", bufsize=2**16)
