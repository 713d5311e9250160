"""Recognises what imgtool wrote into a project, which must not go into the project's next image."""

import contextlib
import json
from collections.abc import Set
from pathlib import Path

from imgprobe.report import destination
from imgtool.project import context

_OCI_LAYOUT = {"blobs", "ingest", "index.json", "index.json.lock", "oci-layout"}


def inside(folder: Path, entries: Set[str]) -> set[str]:
    """Return the paths, from this folder, of a rendered context, a report or a build cache that it holds."""
    if "blobs" in entries and entries <= _OCI_LAYOUT and ("ingest" in entries or _names_a_build_cache(folder)):
        return set(entries)
    found = set()
    if context.LISTING in entries:
        found |= {context.LISTING, *context.listed(folder)}
    if "logs" in entries:
        # A folder that cannot be read is reported if it is to be copied.
        with contextlib.suppress(OSError):
            found |= destination.own_files(folder)
    return found


def _names_a_build_cache(folder: Path) -> bool:
    """BuildKit leaves an empty folder `ingest`, but a cache that CI restored may have lost it."""
    try:
        digest = json.loads((folder / "index.json").read_bytes())["manifests"][0]["digest"]
        return b"application/vnd.buildkit.cacheconfig" in folder.joinpath("blobs", *digest.split(":")).read_bytes()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
