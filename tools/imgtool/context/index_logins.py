"""Keeps the logins in index addresses out of the context. The build has them as a secret, and no layer may."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from imgtool.access import indexes, placeholders
from imgtool.access.placeholders import Placeholders
from imgtool.config import config_file
from imgtool.context.context import Item
from imgtool.project.lookup import Project

_NAMES_INDEXES = re.compile(
    r"pyproject\.toml|uv\.(toml|lock)|pylock.*\.toml|pip\.conf|Pipfile(\.lock)?|.*(requirements|constraints).*\.(txt|in)"
)


def is_cleaned(path: Path, project: Project) -> bool:
    """Return whether a file may name indexes. A requirements file may have any name."""
    in_folder = path.parent.name == "requirements" and path.suffix in (".txt", ".in")
    if in_folder or _NAMES_INDEXES.fullmatch(path.name):
        return True
    return any(path.name == each.name and path.resolve() == each.resolve() for each in _read(project.lock.files))


@functools.cache
def _read(files: tuple[Path, ...]) -> set[Path]:
    return {*files, *(path.resolve() for path in files)}


def removed_from(files: Mapping[str, Item], project: Project) -> dict[str, Item]:
    return {
        name: _without_logins(item, project)
        if is_cleaned(item if isinstance(item, Path) else Path(name), project)
        else item
        for name, item in files.items()
    }


def _without_logins(item: Item, project: Project) -> Item:
    if item is None or (isinstance(item, Path) and (item.is_symlink() or not item.is_file())):
        return item
    content = item.read_bytes() if isinstance(item, Path) else item[0]
    # The file may have tokens of its own, and a uv.lock has the values of the variables that pyproject.toml names.
    own = placeholders.of([config_file.decode(content, "replace")])
    cleaned = indexes.without_logins(content, Placeholders({**project.access.placeholders.values, **own.values}))
    return item if cleaned == content else (cleaned, False)
