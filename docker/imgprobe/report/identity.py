"""The findings that say what a report is about: which project, venv or files, and which image."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence

from imgprobe import manifest
from imgprobe.findings import Finding

PROJECT = "check.project"
_DOCKER_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}


def checked(kind: str, subject: str, description: str, config: str | None = None, **evidence: object) -> Finding:
    """`kind` is project, stack, image, venv or files. `config` is the file in which waivers belong."""
    evidence = {"kind": kind, "config": config, **evidence}
    return Finding(PROJECT, "pass", None, "read", subject, f"This report is about {description}.", None, evidence)


def checked_image(name: str, config: str | None = None) -> Finding:
    return checked("image", name, f"the image {name}", config)


def checked_paths(kind: str, paths: Sequence[str], config: str | None = None) -> Finding:
    subject = ", ".join(map(os.path.abspath, paths))
    return checked(kind, subject, f"the venv {subject}" if kind == "venv" else subject, config)


def digest_in(reference: str) -> str | None:
    match = re.search(r"@(sha256:[0-9a-f]{64})$", reference)
    return match[1] if match else None


def known(name: str, digests: Sequence[str], machine: str) -> Finding:
    evidence = {"image": name, "digests": list(digests), "platform": f"linux/{_DOCKER_NAMES.get(machine, machine)}"}
    return Finding("check.image", "pass", None, "read", name, f"This report is of {digests[-1]}.", None, evidence)


def of_this_container(reference: str) -> Finding:
    """On the word of whoever started it, since a container cannot see its own image's digest."""
    if digest := digest_in(reference):
        return known(reference, [digest], platform.machine())
    if digests := manifest.source_digests():
        return known(reference, digests, platform.machine())
    message = "This report is tied to no digest, since a tag or a file can change."
    remedy = "Name the image as NAME@sha256:DIGEST, or make the file with `imgtool export`."
    return Finding("check.image", "skip", None, "read", reference, message, remedy, {"image": reference})
