"""Lists the files of a folder that go into an image."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path

from imgprobe.errors import BadInput
from imgtool.project import context, dockerignore, own_output
from imgtool.project.dockerignore import IgnoreResult, Pattern

MOST_FILES = 200_000
DEEPEST = 100


def _any_of(*names: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, names)))


# Both kinds are left out at any depth, unless a `!` line of .dockerignore spells out the name.
_CREDENTIALS = _any_of(".env", ".env.*", ".envrc", ".netrc", ".pypirc", ".git-credentials")
# These were made for this machine, and would hide what the image builds.
_LOCAL = _any_of(".git", ".venv", "__pycache__", "*.egg-info", "*.cpython-*.so", ".*_cache")
_SAMPLES = _any_of(".env*.example", ".env*.sample", ".env*.template")


@dataclass(frozen=True)
class _TreeEntry:
    path: str = ""
    verdict: IgnoreResult = field(default_factory=IgnoreResult)
    awaited: tuple[Pattern, ...] | None = None
    """If this is not None, the path is left out by default, and only these exceptions can take back a part of it."""
    taken_back: bool = False

    @property
    def is_kept(self) -> bool:
        return not self.verdict.ignored and self.awaited is None


class FileTree:
    """`names` has the files, links and folders, as paths from the top.

    `withheld` has real, absolute paths to leave out. A link on the way to one of `packages` is listed as a folder.
    """

    def __init__(self, top: Path, withheld: Set[str] = frozenset(), packages: Set[str] = frozenset()) -> None:
        self.names: set[str] = set()
        self._top, self._withheld, self._packages = top, withheld, packages
        self._routes = {*packages, *context.folders_of(packages)}
        self._ignore = dockerignore.read(top)
        self._written: set[str] = set()
        pending = [_TreeEntry()] if top.is_dir() else []
        while pending:
            pending += self._visit(pending.pop())
        # A folder that holds nothing but imgtool's output is not the user's either.
        self.names -= context.folders_of(self._written)
        self.names |= context.folders_of(self.names)

    def _visit(self, folder: _TreeEntry) -> list[_TreeEntry]:
        """Add the folder's own entries, and return the folders to visit next."""
        found = self._entries(folder)
        prefix = f"{folder.path}/" if folder.path else ""
        output = {prefix + name for name in own_output.inside(self._top / folder.path, {x.name for x in found})}
        self._written |= output
        real = os.path.realpath(self._top / folder.path)
        if self._leads_only_to_packages(folder.path, real):
            found = [each for each in found if prefix + each.name in self._routes]
        below = []
        for each in found:
            path = prefix + each.name
            if os.path.join(real, each.name) in self._withheld or path in self._written:
                continue
            is_folder, is_file = each.is_dir(follow_symlinks=path in self._routes), each.is_file(follow_symlinks=False)
            entry = self._judged(path, folder, is_file)
            if entry.is_kept and (is_folder or is_file or each.is_symlink()):
                self.names.add(path)
            if is_folder and self._looks_inside(entry):
                below.append(entry)
        if len(self.names) > MOST_FILES:
            raise BadInput(
                f"{self._top} has more than {MOST_FILES:,} files, which is the limit. "
                f"It was reached in {prefix.partition('/')[0] or 'the top folder'}.",
                "Name data and output folders in .dockerignore, and mount them when the image runs.",
            )
        return below

    def _leads_only_to_packages(self, folder: str, real: str) -> bool:
        """A link above a package may lead to a folder that has much else, which is no part of the project."""
        if folder not in self._routes or self._packages & {folder, *context.folders_of([folder])}:
            return False
        return not Path(real).is_relative_to(self._top.resolve())

    def _entries(self, folder: _TreeEntry) -> list[os.DirEntry[str]]:
        if folder.path.count("/") >= DEEPEST:
            if not folder.is_kept:
                return []
            raise BadInput(
                f"{self._top / folder.path[:60]}... has folders more than {DEEPEST} deep, which is the limit.",
                "Remove that folder, or name it in .dockerignore.",
            )
        try:
            return list(os.scandir(self._top / folder.path))
        except OSError as error:
            if not folder.is_kept:
                return []
            raise BadInput(
                f"{self._top / folder.path} cannot be read: {error.strerror}.",
                "Make it readable, or name it in .dockerignore.",
            ) from error

    def _judged(self, path: str, parent: _TreeEntry, is_file: bool) -> _TreeEntry:
        verdict = self._ignore.judge(path, parent.verdict, is_file)
        name, awaited = posixpath.basename(path), parent.awaited
        if not parent.taken_back and _is_left_out_by_default(name):
            candidates = self._ignore.exceptions if awaited is None else awaited
            awaited = tuple(pattern for pattern in candidates if pattern.spells_out(name))
        if awaited and any(pattern.matches(path) for pattern in awaited):
            return _TreeEntry(path, verdict, None, taken_back=True)
        return _TreeEntry(path, verdict, awaited, parent.taken_back)

    def _looks_inside(self, folder: _TreeEntry) -> bool:
        if folder.awaited is not None and not any(pattern.may_match_below(folder.path) for pattern in folder.awaited):
            return False
        return not folder.verdict.ignored or self._ignore.looks_inside(folder.path)


def _is_left_out_by_default(name: str) -> bool:
    return bool(_LOCAL.match(name) or (_CREDENTIALS.match(name) and not _SAMPLES.match(name)))
