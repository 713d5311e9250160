"""An image's files as one tar stream, with the files that a cluster's runtime needs added."""

import io
import posixpath
import tarfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO

from imgtool.engine.streams import read_tar

Addition = tuple[tarfile.TarInfo, bytes]

_SECONDS_BETWEEN_NOTES = 15
_BUFFER = 2**16


def file(name: str, content: str, mode: int = 0o644) -> Addition:
    member, data = tarfile.TarInfo(name.lstrip("/")), content.encode()
    member.size, member.mode = len(data), mode
    return member, data


def folder(name: str) -> Addition:
    member = tarfile.TarInfo(name.lstrip("/"))
    member.type, member.mode = tarfile.DIRTYPE, 0o755
    return member, b""


def copy_of(path: Path, name: str) -> Addition:
    if path.is_symlink():
        member = tarfile.TarInfo(name)
        member.type, member.linkname, member.mode = tarfile.SYMTYPE, str(path.readlink()), 0o777
        return member, b""
    return folder(name) if path.is_dir() else file(name, path.read_text("utf-8"), path.stat().st_mode & 0o755)


def write(
    chunks: Iterable[bytes], additions: Iterable[Addition], output: IO[bytes], on_progress: Callable[[int], None]
) -> None:
    """An added file replaces the image's. An added folder is made only if the image lacks it."""
    added = {member.name: (member, content) for member, content in additions if member.name}
    seen, written, last_note = set(), 0, time.monotonic()
    with read_tar(chunks) as source, tarfile.open(fileobj=output, mode="w|", bufsize=_BUFFER) as target:
        for member in source:
            name = member.name
            is_replaced = name in added and not added[name][0].isdir()
            # Docker puts these into each container. They are no part of the image.
            if is_replaced or name == ".dockerenv" or name.startswith("dev/"):
                continue
            seen.add(name)
            target.addfile(member, source.extractfile(member) if member.isfile() else None)
            written += member.size
            if time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
                on_progress(written)
                last_note = time.monotonic()
        for member, content in _missing(added, seen):
            target.addfile(member, io.BytesIO(content))


def _missing(added: Mapping[str, Addition], seen: set[str]) -> list[Addition]:
    missing = dict(added)
    for name in added:
        while name := posixpath.dirname(name):
            missing.setdefault(name, folder(name))
    return [missing[name] for name in sorted(missing) if name not in seen]
