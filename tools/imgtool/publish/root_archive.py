"""An image's files as one tar stream, with the files that a cluster's runtime needs added."""

import io
import posixpath
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from imgprobe.errors import BadInput
from imgtool.engine.streams import read_tar

Addition = tuple[tarfile.TarInfo, bytes]

_SECONDS_BETWEEN_NOTES = 15
_BUFFER = 2**16
_MOST_LINKS = 40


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
    """An added file replaces the image's. An added folder or link is made only if the image has nothing there."""
    added = {member.name: (member, content) for member, content in additions if member.name}
    seen: dict[str, tarfile.TarInfo] = {}
    written, last_note = 0, time.monotonic()
    with read_tar(chunks) as source, tarfile.open(fileobj=output, mode="w|", bufsize=_BUFFER) as target:
        for member in source:
            name = member.name
            is_replaced = name in added and added[name][0].isfile() and not member.isdir()
            # Docker puts these into each container. They are no part of the image.
            if is_replaced or name == ".dockerenv" or name.startswith("dev/"):
                continue
            seen[name] = member
            target.addfile(member, source.extractfile(member) if member.isfile() else None)
            written += member.size
            if time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
                on_progress(written)
                last_note = time.monotonic()
        for member, content in _missing(added.values(), seen):
            target.addfile(member, io.BytesIO(content))


def _missing(additions: Iterable[Addition], seen: dict[str, tarfile.TarInfo]) -> Iterator[Addition]:
    """Yield what the image lacks, after the folders above it. mksquashfs takes no path that leads through a link."""
    for member, content in sorted(additions, key=lambda each: each[0].name):
        parent, name = posixpath.split(member.name)
        path = _real(member.name, seen) if member.isdir() else posixpath.join(_real(parent, seen), name)
        above = [str(each) for each in reversed(PurePosixPath(path).parents[:-1])]
        obstacles = [each for each in above if each in seen and not seen[each].isdir()] + [path] * (path in seen)
        if obstacles and member.isfile():
            raise BadInput(
                f"The exported file needs its own /{member.name}, and the image's /{obstacles[0]} is in the way.",
                f"Build the image with another name for /{obstacles[0]}.",
            )
        if path and not obstacles:
            for each, data in [*(folder(x) for x in above if x not in seen), (member.replace(name=path), content)]:
                seen[each.name] = each
                yield each, data


def _real(path: str, seen: Mapping[str, tarfile.TarInfo]) -> str:
    """Follow the image's links, as a process inside it would."""
    real, pending, links = "", path.split("/"), 0
    while pending:
        step = posixpath.normpath(posixpath.join("/", real, pending.pop(0))).lstrip("/")
        if step in seen and seen[step].issym() and (links := links + 1) <= _MOST_LINKS:
            pending[:0] = seen[step].linkname.split("/")
            real = "" if seen[step].linkname.startswith("/") else real
        else:
            real = step
    return real
