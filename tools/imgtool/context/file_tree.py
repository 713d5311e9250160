"""Lists the files of a folder that go into an image, without ignored files, secrets and imgtool's own output."""

import contextlib
import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from imgprobe import files, manifest, masking
from imgprobe.errors import BadInput
from imgprobe.report import destination
from imgtool import context, process
from imgtool.context import dockerignore, mount_points
from imgtool.context.dockerignore import Pattern
from imgtool.project import git

MOST_FILES = 200_000
DEEPEST = 100

WHEEL_LISTING = "imgtool-wheels.json"
_OCI_LAYOUT = {"blobs", "ingest", "index.json", "index.json.lock", "oci-layout"}
_UNFINISHED = re.compile(re.escape(files.UNFINISHED_PREFIX) + r"[a-z0-9_]{8}")
# An older export is often kept under a name such as train.sqsh.old.
_MAY_BE_WRITTEN = re.compile(r"\.(sqsh|squashfs|sif|cdx\.json)\b")
_HEAD = 2**22
_CHECKSUM_BLOCK = 4096


def _any_of(*names: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, names)))


# These were made for this machine, and would hide what the image builds. They are left out at any depth, unless git
# tracks them or a `!` line of .dockerignore spells out the name.
_LOCAL = _any_of(".git", ".venv", "__pycache__", "*.egg-info", "*.cpython-*.so", ".*_cache")
# A venv may have such a name too.
_LOCAL_FOLDER = _any_of(".env", ".env.*")


@dataclass(frozen=True)
class _TreeEntry:
    path: str = ""
    ignored: bool = False
    awaited: tuple[Pattern, ...] | None = None
    """If this is not None, the path is left out by default, and only these exceptions can take back a part of it."""
    taken_back: bool = False
    is_tracked: bool = False
    """git tracks the file, or a file in the folder."""

    @property
    def is_kept(self) -> bool:
        return not self.ignored and (self.awaited is None or self.is_tracked)


class FileTree:
    """`names` has the files, links and folders, as paths from the top. `secrets` has those left out as secrets, and
    `compiled` the extension modules that are left out of a folder that git knows nothing of.

    `withheld` has real, absolute paths to leave out. A link on the way to one of `packages` is listed as a folder.
    `is_cleaned` says of a file that its copy will have no logins, so that it need not be left out.
    """

    def __init__(
        self,
        top: Path,
        withheld: Set[str] = frozenset(),
        packages: Set[str] = frozenset(),
        ignore_file: str | None = None,
        is_cleaned: Callable[[Path], bool] = lambda _: False,
    ) -> None:
        self.names: set[str] = set()
        self.secrets: set[str] = set()
        self.compiled: set[str] = set()
        self._is_cleaned = is_cleaned
        self._tracked: set[str] = set()
        self._top, self._withheld, self._packages = top, withheld, packages
        self._routes = {*packages, *context.folders_of(packages)}
        self._ignore = dockerignore.read(top, ignore_file)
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
        output = {prefix + name for name in own_output(self._top / folder.path, {x.name for x in found})}
        self._written |= output
        if not folder.path or folder.path in self._packages or any(each.name == ".git" for each in found):
            tracked = {prefix + name for name in git.tracked(self._top / folder.path)}
            self._tracked |= tracked | context.folders_of(tracked)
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
            if is_file and entry.is_kept and mount_points.is_marked(self._top / path):
                continue
            if entry.is_kept and (is_folder or is_file or each.is_symlink()):
                (self.secrets if not is_folder and self._is_secret(path) else self.names).add(path)
            elif folder.is_kept and not entry.ignored and path.endswith(".so") and not self._tracked:
                self.compiled.add(path)
            if is_folder and self._looks_inside(entry):
                below.append(entry)
        if len(self.names) > MOST_FILES:
            raise BadInput(
                f"{self._top} has more than {MOST_FILES:,} files, which is the limit. "
                f"It was reached in {prefix.partition('/')[0] or 'the top folder'}.",
                "Name data and output folders in .dockerignore, and mount them when the image runs.",
            )
        return below

    def _is_secret(self, path: str) -> bool:
        return (
            masking.is_secret_file(self._top, path, path in self._tracked)
            and not self._is_cleaned(self._top / path)
            and not any(pattern.asks_for_secret(path) for pattern in self._ignore.exceptions)
        )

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
        ignored = self._ignore.ignores(path, is_file)
        name, awaited = posixpath.basename(path), parent.awaited
        is_local = _LOCAL.match(name) or (_LOCAL_FOLDER.match(name) and (self._top / path).is_dir())
        if is_local and not parent.taken_back:
            candidates = self._ignore.exceptions if awaited is None else awaited
            awaited = tuple(pattern for pattern in candidates if pattern.spells_out(name))
        if awaited and any(pattern.matches(path) for pattern in awaited):
            return _TreeEntry(path, ignored, None, taken_back=True)
        # The image's own venv may go where the project's is.
        is_tracked = path in self._tracked and path != ".venv"
        return _TreeEntry(path, ignored, awaited, parent.taken_back, is_tracked)

    def _looks_inside(self, folder: _TreeEntry) -> bool:
        is_awaited = folder.awaited is None or any(pattern.may_match_below(folder.path) for pattern in folder.awaited)
        if not is_awaited and not folder.is_tracked:
            return False
        return not folder.ignored or self._ignore.looks_inside(folder.path)


def own_output(folder: Path, entries: Set[str]) -> set[str]:
    """Return the paths, from this folder, of the contexts, reports, caches, wheels, exports and SBOMs that it holds."""
    if "blobs" in entries and entries <= _OCI_LAYOUT and ("ingest" in entries or _names_a_build_cache(folder)):
        return set(entries)
    found = {name for name in entries if _UNFINISHED.fullmatch(name) and (folder / name).is_dir()}
    found |= {name for name in entries if _MAY_BE_WRITTEN.search(name) and _is_export_or_sbom(folder / name)}
    if WHEEL_LISTING in entries:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            wheels = json.loads((folder / WHEEL_LISTING).read_bytes())["wheels"]
            found |= {WHEEL_LISTING, *(str(wheel["file"]) for wheel in wheels)}
    if context.LISTING in entries:
        found |= {context.LISTING, *context.listed(folder)}
    if "logs" in entries:
        # A folder that cannot be read is reported if it is to be copied.
        with contextlib.suppress(OSError):
            found |= destination.own_files(folder)
    return found


def _is_export_or_sbom(path: Path) -> bool:
    """The file itself says so, wherever and whenever it was written. A data set with such a name is the user's."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD)
            file.seek(max(0, path.stat().st_size - _CHECKSUM_BLOCK))
            if file.read().startswith(b"imgtool-checksum "):
                return True
        # An export that has been changed, or that an earlier release wrote, does not end with its checksum.
        if head.startswith(b"hsqs"):
            return bool(process.answer("unsquashfs", "-cat", path.absolute(), manifest.SOURCE_PATH))
    except OSError:
        return False
    if b"SIF_MAGIC" in head[:64]:
        return b'"imgtool.source"' in head
    return re.search(rb'"type": "application",\s*"name": "imgtool"', head[:4096]) is not None


def _names_a_build_cache(folder: Path) -> bool:
    """BuildKit leaves an empty folder `ingest`, but a cache that CI restored may have lost it."""
    try:
        digest = json.loads((folder / "index.json").read_bytes())["manifests"][0]["digest"]
        return b"application/vnd.buildkit.cacheconfig" in folder.joinpath("blobs", *digest.split(":")).read_bytes()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
