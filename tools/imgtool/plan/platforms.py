"""The CPU platforms that an image can be built for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    docker: str
    machine: str


AMD64 = Platform("linux/amd64", "x86_64")
ARM64 = Platform("linux/arm64", "aarch64")


def of_machine(machine: str) -> Platform:
    """From what uname or an engine reports."""
    return ARM64 if machine.lower() in ("aarch64", "arm64") else AMD64
