"""Faults of a folder of installed packages as a whole."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from imgprobe import drivers
from imgprobe.audit import known_libraries
from imgprobe.audit.survey import Site
from imgprobe.audit.tree import Tree
from imgprobe.cuda_libraries import cuda_major
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.versions import Version


def dangling(site: Site, tree: Tree) -> Iterator[Finding]:
    python = f"{site.venv}/bin/python"
    lost = [python] if tree.stat(f"{site.venv}/pyvenv.cfg") and not tree.stat(python) else []
    if lost := lost + [path for path in site.dangling if known_libraries.CODE_FILE.search(path)]:
        message = f"{len(lost)} of its links lead nowhere, such as {lost[0]}. A package of such links imports as empty."
        remedy = "Keep uv's cache and Python where the venv was made with them, or install with --link-mode=copy."
        yield Finding("audit.dangling", "fail", None, "read", site.venv, message, remedy, {"links": lost[:20]})


def root_only(site: Site, tree: Tree) -> Iterator[Finding]:
    """Clusters run an image as their own users, and mount over /root."""
    python = f"{site.venv}/bin/python"
    places = {site.path, *site.link_targets, *([tree.resolve(python)] if tree.stat(python) else [])}
    folders = {place[: match.start()] for place in places for match in re.finditer("/", place + "/") if match.start()}
    for folder in sorted(folders):
        if folder == "/root" or ((found := tree.stat(folder)) and not found.st_mode & 0o001):
            example = min(place for place in places if posixpath.commonpath([place, folder]) == folder)
            message = f"It depends on {example}, and other users cannot rely on reaching {folder}."
            remedy = "Put the venv, UV_PYTHON_INSTALL_DIR and UV_CACHE_DIR under /opt, readable by all."
            yield Finding("audit.root-only", "warn", None, "read", site.venv, message, remedy, {"folder": folder})
            return


def runtime(subject: str, majors: set[int], gpus: Sequence[Gpu], driver: Version) -> Iterator[Finding]:
    if not majors:
        return
    for gpu in gpus:
        status, message, remedy = drivers.judge(max(majors), gpu, driver)
        yield Finding("audit.driver", status, gpu.arch, "read", subject, message, remedy, {"cuda": max(majors)})


def cuda_of(site: Site) -> set[int]:
    major = cuda_major({owner.name: owner.version for owner in site.owners})
    return {major} if major else set()
