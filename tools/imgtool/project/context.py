"""Writes a build context to a folder, and never over anything that imgtool did not put there."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from imgprobe.errors import BadInput

LISTING = ".imgtool-files"

# Content and whether it is executable; or a file, link or folder to copy as it is; or None for an empty folder.
Item = tuple[bytes, bool] | Path | None


def write(items: Mapping[str, Item], folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "Pass a folder to -o.")
    listing = folder / LISTING
    try:
        earlier = set(json.loads(listing.read_text())) if listing.is_file() else set()
    except ValueError:
        earlier = set()
    for name in items.keys() - earlier:
        if os.path.lexists(folder / name) and not (earlier and (folder / name).is_dir()):
            raise BadInput(f"{folder / name} exists, and imgtool did not write it.", "Give -o a new or empty folder.")

    folder.mkdir(parents=True, exist_ok=True)
    # Listed before they are written, so that an interrupted run can be repeated.
    listing.write_text(json.dumps(sorted({*earlier, *items}), indent=0))
    for name in sorted(earlier, reverse=True):
        _remove(folder, name)
    # Modes are copied into the image, where any user must be able to read, whatever this one's umask.
    for parent in sorted({parent for name in items for parent in Path(name).parents[:-1]}):
        _put(None, folder / parent)
    for name, item in items.items():
        _put(item, folder / name)
    listing.write_text(json.dumps(sorted(items), indent=0))


def _put(item: Item, path: Path) -> None:
    if isinstance(item, Path) and item.is_symlink():
        path.symlink_to(os.readlink(item))
    elif isinstance(item, tuple):
        path.write_bytes(item[0])
        path.chmod(0o755 if item[1] else 0o644)
    elif item is None or item.is_dir():
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    else:
        # With its time kept, BuildKit need not read it again.
        shutil.copy2(item, path)
        path.chmod(0o755 if item.stat().st_mode & 0o100 else 0o644)


def _remove(folder: Path, name: str) -> None:
    if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
        return
    for path in (folder / part for part in (Path(name), *Path(name).parents[:-1])):
        if path.is_dir() and not path.is_symlink():
            if any(path.iterdir()):
                return
            path.rmdir()
        elif path == folder / name:
            path.unlink(missing_ok=True)
