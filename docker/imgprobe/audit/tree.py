"""The file system under audit. It may be an image unpacked in a folder, whose links mean what they would inside it."""

from __future__ import annotations

import errno
import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterator

# The other probes compile into a folder of this name while the audit runs.
SCRATCH_PREFIX = "imgprobe-scratch-"
DEEPEST = 200
_MOST_LINKS = 40
_LARGEST_TEXT = 2**26
# Whatever a venv uses of it is reached through that venv's links.
_UV_CACHE = re.compile(r"(archive|builds|git|sdists|wheels)-v[0-9]+")
_NOT_OF_THE_IMAGE = {"/proc", "/sys", "/dev", "/run", "/.imgtool"}


class Tree:
    def __init__(self, top: str = "", enter_mounts: bool = True) -> None:
        self.top = top
        self._enter_mounts = enter_mounts
        self.reached: set[str] = set()
        """Of any other path, nothing was learnt but its name and where it leads."""

    def resolve(self, path: str) -> str:
        """The real path within the tree. Raises OSError for what is missing, and for a loop."""
        if not self.top:
            os.stat(path)
            return os.path.realpath(path)
        done, pending, links = "/", path.split("/")[::-1], 0
        while pending:
            step = posixpath.normpath(posixpath.join(done, pending.pop()))
            if not stat.S_ISLNK(os.lstat(self.top + step).st_mode):
                done = step
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                target = os.readlink(self.top + step)
                done = "/" if target.startswith("/") else done
                pending += target.split("/")[::-1]
        return done

    def outside(self, path: str) -> str:
        """A path by which this process reaches the same file."""
        self.reached.add(path)
        return self.top + self.resolve(path) if self.top else path

    def stat(self, path: str) -> os.stat_result | None:
        try:
            return os.stat(self.outside(path))
        except (OSError, ValueError):
            return None

    def identity(self, path: str) -> tuple[int, int] | None:
        """The result is equal for every name of one regular file."""
        found = self.stat(path)
        return (found.st_dev, found.st_ino) if found and stat.S_ISREG(found.st_mode) else None

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.outside(folder)))
        except (OSError, ValueError):
            return []

    def read(self, path: str, most: int = _LARGEST_TEXT) -> bytes:
        """The result is empty if the path cannot be read."""
        try:
            if self.identity(path):
                with open(self.outside(path), "rb") as file:
                    return file.read(min(most, os.fstat(file.fileno()).st_size))
        except OSError:
            pass
        return b""

    def text(self, path: str, most: int = _LARGEST_TEXT) -> str:
        return os.fsdecode(self.read(path, most))

    def walk(self, folder: str, on_error: Callable[[str, str], None]) -> Iterator[tuple[str, bool]]:
        """Every path that is no folder, and whether it is a link. No link is followed."""
        pending = [(folder, 0)]
        while pending:
            current, depth = pending.pop()
            try:
                if depth > DEEPEST:
                    raise OSError(0, f"it is nested deeper than the limit of {DEEPEST} folders")
                with os.scandir(self.top + current) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                on_error(current, error.strerror or "")
                continue
            for entry in entries:
                path = posixpath.join(current, entry.name)
                if not entry.is_dir(follow_symlinks=False):
                    yield path, entry.is_symlink()
                elif folder != "/" or self._is_of_the_image(path, entry.name):
                    pending.append((path, depth + 1))

    def _is_of_the_image(self, path: str, name: str) -> bool:
        if path in _NOT_OF_THE_IMAGE or name.startswith(SCRATCH_PREFIX) or _UV_CACHE.fullmatch(name):
            return False
        return self._enter_mounts or not os.path.ismount(path)
