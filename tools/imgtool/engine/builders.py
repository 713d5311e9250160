"""buildx's builders, and which one --builder names for each platform."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from imgprobe.errors import BadInput
from imgtool.config import platforms
from imgtool.config.platforms import Platform


@dataclass(frozen=True)
class Builder:
    name: str
    native: tuple[Platform, ...]
    """These are the platforms that its nodes run without emulation."""
    in_engine: bool = True
    """It is built into a Docker daemon, so it sees that daemon's images and leaves its results there."""
    context: str | None = None
    """This Docker context reaches that daemon, if it is not the current one."""


def parse(flags: Iterable[str]) -> dict[Platform | None, str]:
    """Read NAME and PLATFORM=NAME. A bare NAME, under the key None, serves every platform that has no other."""
    names: dict[Platform | None, str] = {}
    for word in (each for flag in flags for each in re.split(r"[\s,]+", flag) if each):
        platform, _, name = word.rpartition("=")
        key = platforms.parse(platform)[0] if platform else None
        if not re.fullmatch(r"\w[\w.+-]*", name) or names.setdefault(key, name) != name:
            raise BadInput(
                f"--builder {word} is not a builder's name, or is a second builder for the same platform.",
                "Give at most one NAME, and one PLATFORM=NAME for each platform.",
            )
    return names
