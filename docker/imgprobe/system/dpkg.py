"""Reads the list of a Debian system's installed packages."""

from __future__ import annotations

import re
from collections.abc import Iterator

STATUS_PATH = "/var/lib/dpkg/status"


def installed(status: str) -> Iterator[dict[str, str]]:
    """Yield the fields of each installed package, from the text of the file at STATUS_PATH."""
    for paragraph in status.split("\n\n"):
        fields = dict(re.findall(r"^([\w-]+): *(.*)", paragraph, re.MULTILINE))
        if fields.get("Status", "").endswith(" installed"):
            yield fields
