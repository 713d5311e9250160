"""Dotted versions as tuples, which is all that comparing compilers and Triton releases needs."""

from __future__ import annotations

import re

Version = tuple[int, ...]


def parse(text: str) -> Version:
    """The leading numbers: `3.5.1+git12` is (3, 5, 1)."""
    match = re.match(r"[0-9]+(\.[0-9]+)*", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def show(version: Version) -> str:
    return ".".join(map(str, version))
