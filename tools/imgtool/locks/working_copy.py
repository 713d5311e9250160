"""A temporary copy of a project for uv to run in, so that neither uv nor a build backend writes to the project."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from imgtool.config import config_file

_UV_FILES = ("pyproject.toml", "uv.toml")
# A backend reads and rewrites only small files. Larger ones, and folders of data, are linked.
_LARGEST_COPY = 256 * 1024
_MOST_ENTRIES = 1000
_MOST_LEVELS = 12
_LINKED_FOLDERS = (".git", "node_modules")


@contextlib.contextmanager
def of(folder: Path, builds: bool) -> Iterator[Path]:
    """Yield a copy whose path ends in the folder's own. It has only links, unless uv will run a build backend."""
    folder = folder.resolve()
    with tempfile.TemporaryDirectory(prefix="imgtool-") as scratch:
        copy = Path(scratch).resolve() / folder.relative_to("/")
        copy.mkdir(parents=True, exist_ok=True)
        _fill(folder, copy, _MOST_LEVELS if builds else 0)
        # Relative paths may lead out of the project.
        for parent, copied_parent in zip(folder.parents, copy.parents, strict=False):
            _fill(parent, copied_parent, 0)
        yield copy


def original(text: str, copy: Path, folder: Path) -> str:
    """Return uv's output with each path in the copy replaced by the project's own."""
    top = copy.parents[len(folder.resolve().parents) - 1] if folder.resolve().parents else copy
    return text.replace(str(top), "")


def state_metadata(copy: Path, entries: Sequence[Mapping[str, object]]) -> None:
    """Add to uv's `dependency-metadata`, for which uv has no flag."""
    path = copy / ("uv.toml" if (copy / "uv.toml").is_file() else "pyproject.toml")
    document = config_file.read_toml(path)
    settings = document if path.name == "uv.toml" else document.setdefault("tool", {}).setdefault("uv", {})
    settings["dependency-metadata"] = [*settings.get("dependency-metadata", ()), *entries]
    # The file may be a link to the project's own.
    path.unlink(missing_ok=True)
    path.write_text(tomlkit.dumps(document), encoding="utf-8")


def _fill(folder: Path, copy: Path, levels: int) -> None:
    try:
        entries = list(os.scandir(folder))
    except PermissionError:
        return
    for entry in entries:
        source, place = Path(entry.path), copy / entry.name
        if os.path.lexists(place) or (levels and entry.name.endswith((".egg-info", "__pycache__"))):
            continue
        if entry.name in _UV_FILES and entry.is_file():
            _copy_without_pin(source, place)
        elif not levels or not os.access(source, os.R_OK):
            place.symlink_to(source)
        elif entry.is_dir(follow_symlinks=False) and _may_have_sources(source):
            place.mkdir()
            _fill(source, place, levels - 1)
        elif entry.is_file() and entry.stat().st_size <= _LARGEST_COPY:
            shutil.copy(source, place)
        else:
            place.symlink_to(source)


def _may_have_sources(folder: Path) -> bool:
    names = os.listdir(folder)
    if folder.name in _LINKED_FOLDERS or "pyvenv.cfg" in names:
        return False
    return len(names) <= _MOST_ENTRIES or any(name.endswith(".py") for name in names)


def _copy_without_pin(source: Path, place: Path) -> None:
    """`required-version` is about the project's own uv, and would stop imgtool's."""
    if not os.access(source, os.R_OK) or b"required-version" not in source.read_bytes():
        place.symlink_to(source)
        return
    try:
        document = tomlkit.parse(config_file.read_text(source))
    except TOMLKitError:
        place.symlink_to(source)
        return
    settings = document if source.name == "uv.toml" else document.get("tool", {}).get("uv", {})
    settings.pop("required-version", None)
    place.write_text(tomlkit.dumps(document), encoding="utf-8")
