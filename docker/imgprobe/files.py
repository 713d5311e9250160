"""Writes a file whole or not at all. Every file that outlives a command is written through `replacing`."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from imgprobe.errors import BadInput, MachineLacks

# Unfinished files are in a folder with this prefix, which a killed process leaves behind.
UNFINISHED_PREFIX = ".imgtool-"


@contextlib.contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if the block ends well.

    A link is followed, and a file that is replaced keeps its permissions. The caller must know that what is there is
    imgtool's own, or else pass `overwrite=False`.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not (overwrite and target.is_file()):
        raise BadInput(f"{path} already exists.", "Move it away, or choose another name.")
    try:
        with tempfile.TemporaryDirectory(prefix=UNFINISHED_PREFIX, dir=target.parent) as scratch:
            unfinished = Path(scratch, target.name)
            yield unfinished
            if target.exists():
                shutil.copymode(target, unfinished)
            unfinished.replace(target)
    except OSError as error:
        raise MachineLacks(
            f"{path} cannot be written: {error.strerror or error}.",
            "Check that its folder exists and is writable, and that its disk has room.",
        ) from error


def write(path: Path, content: str | bytes, *, overwrite: bool = True) -> None:
    with replacing(path, overwrite=overwrite) as unfinished, unfinished.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        # A network disk may report that it is full only now.
        file.flush()
        os.fsync(file.fileno())
