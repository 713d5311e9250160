"""Keeps the logins in index addresses out of the context. The build has them as a secret, and no layer may."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from imgtool.locks import indexes
from imgtool.project.context import Item
from imgtool.project.lookup import Project

_NAMES_INDEXES = re.compile(
    r"pyproject\.toml|uv\.(toml|lock)|pylock.*\.toml|pip\.conf|Pipfile(\.lock)?|.*(requirements|constraints).*\.(txt|in)"
)


def removed_from(files: Mapping[str, Item], project: Project) -> dict[str, Item]:
    # A requirements file may have any name.
    read = {path.resolve() for path in project.lock.files}
    cleaned = dict(files)
    for name, item in files.items():
        in_folder = posixpath.dirname(name).endswith("/requirements") and name.endswith((".txt", ".in"))
        if in_folder or _NAMES_INDEXES.fullmatch(posixpath.basename(name)) or item in read:
            cleaned[name] = _without_logins(item)
    return cleaned


def _without_logins(item: Item) -> Item:
    if item is None or (isinstance(item, Path) and (item.is_symlink() or not item.is_file())):
        return item
    content = item.read_bytes() if isinstance(item, Path) else item[0]
    cleaned = indexes.without_logins(content)
    return item if cleaned == content else (cleaned, False)
