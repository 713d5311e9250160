"""What a build is asked for, once flags, variables and defaults are put together."""

import re
from dataclasses import dataclass
from pathlib import Path

from imgprobe.arch import ArchSet
from imgprobe.assembler.rule import Mode
from imgprobe.errors import BadInput

DEFAULT_BASE = "debian:13-slim"

# Docker's grammar of references: an optional registry, a path, an optional tag.
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"(?:localhost|[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+|[A-Za-z0-9-]+(?=:)|\[[0-9a-fA-F:]+\])(?::[0-9]+)?/"
_NAME = rf"(?:{_REGISTRY})?{_PART}(?:/{_PART})*(?::[A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}})?"


@dataclass(frozen=True)
class Settings:
    folder: Path
    stack: str
    arch: ArchSet
    base: str
    ptxas: Mode


def reference(text: str, flag: str, digest_allowed: bool = False) -> str:
    if len(text) > 255 or not re.fullmatch(_NAME + "(?:@sha256:[0-9a-f]{64})?" * digest_allowed, text):
        raise BadInput(f"{text!r} is not an image name.", f"Give {flag} a lower-case name, such as team/train:v1.")
    return text
