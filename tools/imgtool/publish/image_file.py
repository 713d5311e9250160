"""Exports an image to one file for a cluster. The file appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from imgprobe import manifest
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image
from imgtool.publish import sif, squashfs

_GB = 10**9


@dataclass(frozen=True)
class FileFormat:
    require_programs: Callable[[], None]
    source_record: Callable[[Path], str | None]
    write: Callable[[Daemon, Image, str, Path, Callable[[int], None]], None]
    copies: int
    """This many copies of the image are on the disk at once."""


_SQUASHFS = FileFormat(squashfs.require_programs, squashfs.source_record, squashfs.write, copies=1)
_FORMATS = {
    ".sqsh": _SQUASHFS,
    ".squashfs": _SQUASHFS,
    ".sif": FileFormat(sif.require_programs, sif.source_record, sif.write, copies=2),
}


def require_writable(path: Path) -> None:
    """Raise for all that would stop an export of any image to this file."""
    if path.suffix not in _FORMATS:
        raise BadInput(
            f"The name {path} does not say which kind of file to write.",
            "End it in .sqsh for enroot and pyxis, or in .sif for Apptainer.",
        )
    if not os.access(path.resolve().parent, os.W_OK | os.X_OK) or not path.resolve().parent.is_dir():
        raise BadInput(f"{path.parent} is not a folder that can be written to.", "Make it, or choose another.")
    _FORMATS[path.suffix].require_programs()
    if path.exists() and (not path.is_file() or _FORMATS[path.suffix].source_record(path.absolute()) is None):
        raise BadInput(f"{path} exists, and imgtool did not export it.", "Remove it, or choose another name.")


def export(daemon: Daemon, image: Image, path: Path) -> Finding:
    require_writable(path)
    kind, target = _FORMATS[path.suffix], path.resolve()
    record = manifest.source_record(image.digests)
    is_current = target.exists() and kind.source_record(target) == record
    if not is_current:
        size = daemon.unpacked_size(image)
        _require_room(target.parent, size * kind.copies)
        note(f"Exporting about {size / _GB:.1f} GB to {path}.")
        with tempfile.TemporaryDirectory(prefix=".imgtool-", dir=target.parent) as scratch:
            unfinished = Path(scratch, f"image{path.suffix}")
            kind.write(daemon, image, record, unfinished, lambda done: note(f"  {done / _GB:.1f} GB exported"))
            unfinished.replace(target)
    message = f"{path} already has {image.id}." if is_current else f"{path} is exported from {image.id}."
    evidence = {"file": str(target), "image": image.id, "digests": image.digests, "bytes": target.stat().st_size}
    return Finding("check.export", "pass", None, "read", str(path), message, None, {**evidence, "reused": is_current})


def _require_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise MachineLacks(
            f"The export needs about {needed / _GB:.1f} GB in {folder}, and {free / _GB:.1f} GB is free.",
            "Free disk space there, or write the file to another disk.",
        )
