"""Knows which of the project's files a Dockerfile copies, and where to."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgtool.migration.dockerfile import Line


@dataclass(frozen=True)
class Copy:
    line: Line
    source: str
    """This is a path from the project's folder."""
    place: str
    """This is its path in the image."""
    is_folder: bool


def of_line(line: Line, folder: Path, dockerfile: Path) -> list[Copy] | None:
    """Return what a COPY or an ADD takes from the project, or None if it takes something that is not there."""
    words = [line.expand(word) for word in line.instruction.args]
    if len(words) < 2 or None in words or line.instruction.heredocs:
        return None
    *sources, destination = map(str, words)
    place, found = posixpath.join(line.workdir, destination), []
    for source in sources:
        paths = _matches(source, folder, dockerfile)
        if not paths:
            return None
        for path in paths:
            into = destination.endswith(("/", ".")) or len(sources) > 1 or len(paths) > 1
            inside = posixpath.join(place, path.name) if into and not path.is_dir() else place
            found.append(Copy(line, path.relative_to(folder).as_posix(), posixpath.normpath(inside), path.is_dir()))
    return found


def of_mounts(line: Line, folder: Path, dockerfile: Path) -> Iterator[Copy]:
    for mount in map(mount_options, line.flag("mount")):
        place = mount.get("target") or mount.get("dst") or mount.get("destination")
        if mount.get("type", "bind") == "bind" and "from" not in mount and place:
            for path in _matches(mount.get("source") or mount.get("src") or ".", folder, dockerfile):
                inside = posixpath.normpath(posixpath.join(line.workdir, place))
                yield Copy(line, path.relative_to(folder).as_posix(), inside, path.is_dir())


def mount_options(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (each.partition("=") for each in text.split(","))}


def source_of(word: str, line: Line, copies: Sequence[Copy], folder: Path) -> str | None:
    """Return the project's own path for a path that a command names."""
    path = posixpath.normpath(posixpath.join(line.workdir, word))
    for copy in reversed(copies):
        if path == copy.place:
            return copy.source
        if copy.is_folder and path.startswith(f"{copy.place.rstrip('/')}/"):
            source = posixpath.normpath(posixpath.join(copy.source, posixpath.relpath(path, copy.place)))
            if (folder / source).exists():
                return source
    return None


def _matches(source: str, folder: Path, dockerfile: Path) -> list[Path]:
    """A Dockerfile does not say what its context is, so the project is tried, and then the folders above the file."""
    pattern = posixpath.normpath(source.lstrip("/") or ".")
    if pattern.startswith("..") or "://" in source:
        return []
    if pattern == ".":
        return [folder]
    contexts = [parent for parent in dockerfile.parents if parent.is_relative_to(folder)]
    for context in [folder, *contexts]:
        if paths := sorted(context.glob(pattern.replace("**", "*"))):
            return paths
    return []
