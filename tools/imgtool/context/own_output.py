"""Recognises what imgtool wrote into a project, which must not go into the project's next image."""

import contextlib
import json
import re
import subprocess
from collections.abc import Set
from pathlib import Path

from imgprobe import files, manifest
from imgprobe.report import destination
from imgtool.context import context

WHEEL_LISTING = "imgtool-wheels.json"
_OCI_LAYOUT = {"blobs", "ingest", "index.json", "index.json.lock", "oci-layout"}
_UNFINISHED = re.compile(re.escape(files.UNFINISHED_PREFIX) + r"[a-z0-9_]{8}")
# An older export is often kept under a name such as train.sqsh.old.
_MAY_BE_WRITTEN = re.compile(r"\.(sqsh|squashfs|sif|cdx\.json)\b")
_HEAD = 2**22
_CHECKSUM_BLOCK = 4096


def inside(folder: Path, entries: Set[str]) -> set[str]:
    """Return the paths, from this folder, of the contexts, reports, caches, wheels, exports and SBOMs that it holds."""
    if "blobs" in entries and entries <= _OCI_LAYOUT and ("ingest" in entries or _names_a_build_cache(folder)):
        return set(entries)
    found = {name for name in entries if _UNFINISHED.fullmatch(name) and (folder / name).is_dir()}
    found |= {name for name in entries if _MAY_BE_WRITTEN.search(name) and _is_export_or_sbom(folder / name)}
    if WHEEL_LISTING in entries:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            wheels = json.loads((folder / WHEEL_LISTING).read_bytes())["wheels"]
            found |= {WHEEL_LISTING, *(str(wheel["file"]) for wheel in wheels)}
    if context.LISTING in entries:
        found |= {context.LISTING, *context.listed(folder)}
    if "logs" in entries:
        # A folder that cannot be read is reported if it is to be copied.
        with contextlib.suppress(OSError):
            found |= destination.own_files(folder)
    return found


def _is_export_or_sbom(path: Path) -> bool:
    """The file itself says so, wherever and whenever it was written. A data set with such a name is the user's."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD)
            file.seek(max(0, path.stat().st_size - _CHECKSUM_BLOCK))
            if file.read().startswith(b"imgtool-checksum "):
                return True
        # An export that has been changed, or that an earlier release wrote, does not end with its checksum.
        if head.startswith(b"hsqs"):
            command = ["unsquashfs", "-cat", str(path.absolute()), manifest.SOURCE_PATH]
            return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    except OSError:
        return False
    if b"SIF_MAGIC" in head[:64]:
        return b'"imgtool.source"' in head
    return re.search(rb'"type": "application",\s*"name": "imgtool"', head[:4096]) is not None


def _names_a_build_cache(folder: Path) -> bool:
    """BuildKit leaves an empty folder `ingest`, but a cache that CI restored may have lost it."""
    try:
        digest = json.loads((folder / "index.json").read_bytes())["manifests"][0]["digest"]
        return b"application/vnd.buildkit.cacheconfig" in folder.joinpath("blobs", *digest.split(":")).read_bytes()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
