"""Warns of large files that a build would copy from the project, and refuses too many bytes."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool.context.context import Item

_MB, _GB = 10**6, 10**9
MOST_BYTES = 50 * _GB
LARGE_FILE = 100 * _MB
_LARGE_PROJECT = _GB
_REMEDY = "Name checkpoints and data in .dockerignore, and mount them when the image runs."


def check(folder: Path, files: Mapping[str, Item]) -> list[Finding]:
    # Wheels and archives that the lock names are needed, whatever their size.
    copied = (name for name in files if not re.fullmatch(r"locks/.*|sources/[^/]+/source", name))
    paths = {item for name in copied if isinstance(item := files[name], Path)}
    sizes = Counter({path: path.lstat().st_size for path in paths})
    total = sizes.total()
    large = Counter({os.path.relpath(path, folder.resolve()): x for path, x in sizes.items() if x > LARGE_FILE})
    if not large and total <= _LARGE_PROJECT:
        return []
    if large.total() < total / 2 and total > _LARGE_PROJECT:
        large = _by_top_folder(folder.resolve(), sizes)
    largest = ", ".join(f"{name} ({_shown(size)})" for name, size in large.most_common(5))
    if total > MOST_BYTES:
        cause = f"The project's files come to {_shown(total)}, and the limit is {_shown(MOST_BYTES)}."
        raise BadInput(f"{cause} The largest: {largest}.", _REMEDY)
    message = f"Every build copies {_shown(total)} of the project's files. The largest: {largest}."
    evidence = {"bytes": total, "largest": dict(large.most_common(5))}
    return [Finding("check.large-files", "warn", None, "read", str(folder.resolve()), message, _REMEDY, evidence)]


def _by_top_folder(root: Path, sizes: Mapping[Path, int]) -> Counter[str]:
    found: Counter[str] = Counter()
    for path, size in sizes.items():
        top, slash, _ = os.path.relpath(path, root).partition("/")
        found[top + slash] += size
    return found


def _shown(size: int) -> str:
    return f"{size / _GB:.1f} GB" if size >= _GB else f"{size / _MB:.0f} MB"
