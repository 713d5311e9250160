"""The finding that ties a report to the image that it is about."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence

from imgprobe.findings import Finding

_DOCKER_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}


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
    message = "This report is tied to no digest, since a tag or a file can change."
    remedy = "Name the image as NAME@sha256:DIGEST."
    return Finding("check.image", "skip", None, "read", reference, message, remedy, {"image": reference})
