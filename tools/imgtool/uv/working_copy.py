"""A temporary copy of a project for uv to run in, so that neither uv nor a build backend writes to the project.

The copy has the project at its whole path below a temporary root, with links to all that lies around it, since relative
paths may lead out of the project.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from imgprobe.errors import BadInput, MachineLacks
from imgtool.config import config_file

_UV_FILES = ("pyproject.toml", "uv.toml")
# uv itself reads these, so they are copied at any size.
_READ_BY_UV = re.compile(r".*\.whl|.*-\d+(\.\w+)+(\+[\w.]+)?\.(tar\.gz|zip)|uv\.lock")
# A backend has no use for data and checkpoints. Past these limits it sees a file of zeros, or an empty folder.
_SMALL = 2**20
_LARGEST = 64 * 2**20
_ALL_LARGE = 512 * 2**20
_MOST_ENTRIES = 1000


class WorkingCopy:
    def __init__(self, root: Path, original: Path) -> None:
        self._root, self._room = root, _ALL_LARGE
        self._copied: set[Path] = set()
        self._targets: list[Path] = []
        self._repositories: list[Path] = []
        self.folder = self._place(original)

    def with_original_paths(self, text: str) -> str:
        return text.replace(str(self._root), "")

    def replace(self, original: Path, text: str) -> None:
        """Give the copy this text in place of a file, which need not exist."""
        folder = Path(os.path.realpath(original.parent))
        self._open(folder)
        place = self._place(folder) / original.name
        place.unlink(missing_ok=True)
        place.write_text(text, encoding="utf-8")
        _copied_without_pin(place, place)

    def fill(self, copied: Sequence[Path], linked: Path) -> None:
        for folder in copied:
            self._copy(folder)
        # A link in the project may lead to a file outside it, which a backend writes.
        for target in self._targets:
            if target.is_file() and os.access(target, os.R_OK) and not os.path.lexists(self._place(target)):
                self._place(target).parent.mkdir(parents=True, exist_ok=True)
                self._copy_file(target, self._place(target))
        for folder in {linked, *(each.parent for each in (*copied, *self._targets, *self._repositories))}:
            if folder.is_dir():
                self._open(folder)

    def _place(self, original: Path) -> Path:
        return self._root / original.relative_to("/")

    def _open(self, folder: Path) -> None:
        """Make this folder and those above it real ones, with a link for each entry that they lack."""
        for each in (*reversed(folder.parents), folder):
            place = self._place(each)
            if place.is_symlink():
                place.unlink()
            place.mkdir(exist_ok=True)
            for source in () if self._copied & {each, *each.parents} else _entries(each):
                if not os.path.lexists(place / source.name) and not _copied_without_pin(source, place / source.name):
                    (place / source.name).symlink_to(source)

    def _copy(self, folder: Path) -> None:
        """Nothing that this makes leads back to the original."""
        self._place(folder).mkdir(parents=True, exist_ok=True)
        self._copied.add(folder)
        for source in _entries(folder):
            place = self._place(source)
            if os.path.lexists(place) or source.name.endswith((".egg-info", "__pycache__")):
                continue
            if self._root.is_relative_to(source):
                place.mkdir()  # TMPDIR is inside the project.
            elif source.is_symlink():
                self._targets.append(Path(os.path.realpath(source)))
                place.symlink_to(self._place(self._targets[-1]))
            elif source.name == ".git":
                self._copy_git(source)
            elif source.is_dir():
                if _may_have_sources(source):
                    self._copy(source)
                else:
                    place.mkdir()
            elif source.is_file() and os.access(source, os.R_OK) and not _copied_without_pin(source, place):
                self._copy_file(source, place)

    def _copy_file(self, source: Path, place: Path) -> None:
        size = source.stat().st_size
        if size <= _SMALL or _READ_BY_UV.fullmatch(source.name):
            shutil.copy(source, place)
        elif size <= min(_LARGEST, self._room):
            self._room -= size
            shutil.copy(source, place)
        else:
            with place.open("wb") as file:
                file.truncate(size)

    def _copy_git(self, source: Path) -> None:
        """Many backends ask git for the version. It borrows the original's objects, and never writes to those."""
        place = self._place(source)
        if source.is_file():
            # A worktree or a submodule has its repository elsewhere.
            own = (source.parent / os.fsdecode(source.read_bytes()).removeprefix("gitdir:").strip()).resolve()
            place.write_bytes(os.fsencode(f"gitdir: {self._place(own)}\n"))
            common = own / "commondir"
            for each in ([(own / common.read_text().strip()).resolve()] if common.is_file() else []) + [own]:
                self._copy_git(each)
        elif (source / "HEAD").is_file() and not place.exists():
            self._repositories.append(source)
            self._copied.add(source)
            left_out = ("objects", "lfs", "annex", "logs", "modules", "worktrees", "*.lock", "*.ipc")
            shutil.copytree(source, place, ignore=shutil.ignore_patterns(*left_out), ignore_dangling_symlinks=True)
            (place / "objects/info").mkdir(parents=True)
            (place / "objects/info/alternates").write_bytes(os.fsencode(f"{source / 'objects'}\n"))


@contextlib.contextmanager
def of(folder: Path, built: Iterable[Path] = ()) -> Iterator[WorkingCopy]:
    """Yield a copy that lacks uv's `required-version`.

    It has only links, unless uv may run the backends of the packages in the folders `built`. Then it has a real copy of
    the project, of each of those, and of the git checkouts that they are in.
    """
    folder = folder.resolve()
    packages = [each.resolve() for each in built]
    tops = sorted({_checkout(each) for each in (folder, *packages)}) if packages else []
    with tempfile.TemporaryDirectory(prefix="imgtool-") as scratch:
        copy = WorkingCopy(Path(scratch).resolve(), folder)
        try:
            copy.fill([*tops, *packages, *([folder] if packages else [])], folder)
        except OSError as error:
            raise MachineLacks(
                f"{folder} cannot be copied to {scratch}, where uv runs: {error.strerror or error}.",
                "Make room there, or set TMPDIR to another folder.",
            ) from error
        yield copy


def _checkout(folder: Path) -> Path:
    """A home folder is often a checkout of dotfiles, and has all else in it."""
    above = [each for each in folder.parents if not Path.home().is_relative_to(each)]
    return next((each for each in (folder, *above) if (each / ".git").exists()), folder)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (PermissionError, FileNotFoundError):
        return []


def _may_have_sources(folder: Path) -> bool:
    names = [each.name for each in _entries(folder)]
    if folder.name == "node_modules" or {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"} & set(names):
        return False
    return len(names) <= _MOST_ENTRIES or any(name.endswith((".py", ".whl")) for name in names)


def _copied_without_pin(source: Path, place: Path) -> bool:
    """`required-version` is about the project's own uv, and would stop imgtool's."""
    if source.name not in _UV_FILES or not os.access(source, os.R_OK) or not source.is_file():
        return False
    content = source.read_bytes()
    # uv also passes over settings that are not in UTF-8.
    if b"required-version" not in content and config_file.decode(content, "replace").encode() == content:
        return False
    try:
        document = tomlkit.parse(config_file.read_text(source))
    except (TOMLKitError, BadInput):
        return False
    settings = document if source.name == "uv.toml" else document.get("tool", {}).get("uv", {})
    settings.pop("required-version", None)
    place.write_text(tomlkit.dumps(document), encoding="utf-8")
    return True
