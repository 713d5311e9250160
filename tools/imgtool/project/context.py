"""Writes a rendered context to a folder, and never over anything that imgtool did not put there."""

import os
from collections.abc import Mapping
from pathlib import Path

from imgprobe.errors import BadInput

_LISTING = ".imgtool-files"


def write(files: Mapping[str, tuple[bytes, bool]], folder: Path) -> None:
    """Each file is its content, and whether it is executable."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "Give -o a folder.")
    listing = folder / _LISTING
    earlier = set(listing.read_text().splitlines()) if listing.is_file() else set()
    for name in files.keys() - earlier:
        if os.path.lexists(folder / name):
            raise BadInput(f"{folder / name} exists, and imgtool did not write it.", "Give -o a new or empty folder.")

    folder.mkdir(parents=True, exist_ok=True)
    # Listed before they are written, so that an interrupted run can be repeated.
    listing.write_text("".join(f"{name}\n" for name in sorted({*earlier, *files})))
    for name in earlier:
        _remove(folder, name)
    for name, (content, executable) in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        # Modes are copied into the image, where any user must be able to read, whatever this one's umask.
        path.chmod(0o755 if executable else 0o644)
        for parent in Path(name).parents[:-1]:
            (folder / parent).chmod(0o755)
    listing.write_text("".join(f"{name}\n" for name in files))


def _remove(folder: Path, name: str) -> None:
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        return
    path.unlink(missing_ok=True)
    for parent in Path(name).parents[:-1]:
        if not (folder / parent).is_dir() or any((folder / parent).iterdir()):
            break
        (folder / parent).rmdir()
