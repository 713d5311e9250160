"""Which image each project folder built last, for a bare `imgtool verify`."""

import hashlib
import os
from pathlib import Path

from imgtool import resources


def key(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]


def remember(folder: Path, image: str) -> None:
    (resources.cache_folder("last-built") / key(folder)).write_text(image)


def last_built(folder: Path) -> str | None:
    path = resources.cache_folder("last-built") / key(folder)
    return path.read_text().strip() or None if path.is_file() else None
