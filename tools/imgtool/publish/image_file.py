"""Exports an image to one file for a cluster. The file appears whole or not at all, and never over the user's work.

A container that is saved from an exported file still has that file's record of its source. So the file also ends with
a checksum of itself, in a block that squashfs and SIF readers never reach.
"""

import functools
import hashlib
import json
import os
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Protocol

from imgprobe import files, manifest
from imgprobe.errors import BadInput, MachineLacks, ToolError
from imgprobe.findings import Finding
from imgtool.console import note
from imgtool.publish import sif, squashfs
from imgtool.publish.sources import Source

_GB = 10**9
_BLOCK = 4096
_CHECKSUM_PREFIX = b"imgtool-checksum sha256:"


class FileFormat(Protocol):
    COPIES: int
    """This many copies of the image are on the disk at once."""

    def require_programs(self) -> None: ...

    def source_record(self, path: Path) -> str | None: ...

    def write(self, source: Source, record: str, path: Path) -> None: ...


@dataclass(frozen=True)
class _EarlierExport:
    digests: list[str]
    has_checksum: bool
    """Release 0.1.0 wrote none, so nothing shows whether its files were changed."""


_FORMATS: dict[str, FileFormat] = {".sqsh": squashfs, ".squashfs": squashfs, ".sif": sif}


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
    _earlier_export(path)


def export(source: Source, path: Path) -> Finding:
    require_writable(path)
    image, earlier = source.image, _earlier_export(path)
    is_current = earlier is not None and earlier.digests == image.digests
    if not is_current:
        _write(source, path)
    target = path.resolve()
    message = f"{path} already has {image.id}." if is_current else f"{path} is exported from {image.id}."
    evidence = {"file": str(target), "image": image.id, "digests": image.digests, "bytes": target.stat().st_size}
    return Finding("check.export", "pass", None, "read", str(path), message, None, {**evidence, "reused": is_current})


def tied_if_unchanged(finding: Finding, path: Path) -> Finding:
    """Untie a `check.image` from the digests that a file records, if the file is no longer that image."""
    if (finding.id, finding.status) != ("check.image", "pass") or path.suffix not in _FORMATS or not path.is_file():
        return finding
    status = path.stat()
    try:
        # An intact file needs no program to read it, which a login node may lack.
        if not _is_intact(path.resolve(), status.st_size, status.st_ctime_ns):
            _earlier_export(path)
    except ToolError as error:
        message = f"This report is tied to no digest. {error.cause}"
        remedy = "Verify a file as `imgtool export` wrote it."
        return replace(finding, status="skip", message=message, remedy=remedy, evidence={"image": str(path)})
    return finding


def _write(source: Source, path: Path) -> None:
    kind, size = _FORMATS[path.suffix], source.unpacked_size()
    _require_room(path.resolve().parent, size * kind.COPIES)
    note(f"Exporting about {size / _GB:.1f} GB to {path}.")
    with files.replacing(path) as unfinished:
        kind.write(source, manifest.source_record(source.image.digests), unfinished)
        with unfinished.open("r+b") as file:
            file.write(_checksum_block(file, unfinished.stat().st_size))
        # An export can take minutes, in which the file may have been saved over.
        if (earlier := _earlier_export(path)) and not earlier.has_checksum:
            _set_aside(path.resolve())


def _earlier_export(path: Path) -> _EarlierExport | None:
    """Return None if there is no such file. Raise if it is anything but an export as imgtool left it."""
    if not path.exists():
        return None
    text = _FORMATS[path.suffix].source_record(path.absolute()) if path.is_file() else None
    try:
        record = json.loads(text or "")
        found = _EarlierExport([str(each) for each in record["digests"]], "checksum" in record)
    except (ValueError, KeyError, TypeError):
        raise BadInput(f"{path} exists, and imgtool did not export it.", "Remove it, or choose another name.") from None
    status = path.stat()
    if found.has_checksum and not _is_intact(path.resolve(), status.st_size, status.st_ctime_ns):
        raise BadInput(f"{path} was changed after imgtool exported it.", "Move it away, or choose another name.")
    return found


@functools.cache
def _is_intact(path: Path, size: int, changed_at: int) -> bool:
    """`changed_at` only keeps the cache true, so that a file of many gigabytes is read once."""
    with path.open("rb") as file:
        last_block = os.pread(file.fileno(), _BLOCK, max(size - _BLOCK, 0))
        return last_block.startswith(_CHECKSUM_PREFIX) and last_block == _checksum_block(file, size - _BLOCK)


def _checksum_block(file: IO[bytes], length: int) -> bytes:
    digest = hashlib.sha256()
    while chunk := file.read(min(length - file.tell(), 2**20)):
        digest.update(chunk)
    return (_CHECKSUM_PREFIX + digest.hexdigest().encode()).ljust(_BLOCK, b"\0")


def _set_aside(path: Path) -> None:
    kept = path.with_stem(f"{path.stem}.{uuid.uuid4().hex[:12]}")
    path.rename(kept)
    note(f"The earlier {path.name} has no checksum, so it is kept as {kept.name}. Remove that unless you changed it.")


def _require_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise MachineLacks(
            f"The export needs about {needed / _GB:.1f} GB in {folder}, and {free / _GB:.1f} GB is free.",
            "Free disk space there, or write the file to another disk.",
        )
