"""The CPU platforms that an image can be built for."""

import re
from dataclasses import dataclass

from imgprobe.errors import BadInput


@dataclass(frozen=True)
class Platform:
    docker: str
    machine: str


AMD64 = Platform("linux/amd64", "x86_64")
ARM64 = Platform("linux/arm64", "aarch64")


def of_machine(machine: str) -> Platform:
    """From what uname or an engine reports."""
    return ARM64 if machine.lower() in ("aarch64", "arm64") else AMD64


def parse(text: str) -> tuple[Platform, ...]:
    names = {name: p for p in (AMD64, ARM64) for name in (p.docker.removeprefix("linux/"), p.machine)}
    found = set()
    for word in re.split(r"[\s,;]+", text.strip(" ,;").lower()):
        name = word.removeprefix("linux/").removesuffix("/v8")
        if name not in names:
            raise BadInput(f"Unknown platform {word!r}.", f"Use {AMD64.docker} or {ARM64.docker}.")
        found.add(names[name])
    return tuple(sorted(found, key=lambda platform: platform.docker))
