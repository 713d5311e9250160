"""The CPU platforms that an image can be built for."""

import re
from dataclasses import dataclass

from imgprobe import arch, gpus
from imgprobe.errors import BadInput


@dataclass(frozen=True)
class Platform:
    docker: str
    machine: str

    @property
    def name(self) -> str:
        return self.docker.removeprefix("linux/")


AMD64 = Platform("linux/amd64", "x86_64")
ARM64 = Platform("linux/arm64", "aarch64")
ALL = (AMD64, ARM64)


def of_machine(machine: str) -> Platform:
    """Return the platform for a machine name that uname or Docker reports."""
    return ARM64 if machine.lower() in ("aarch64", "arm64") else AMD64


def implied(targets: str) -> tuple[Platform, ...]:
    """Return the platforms that names of Arm systems imply. Any other GPU is assumed to be on x86-64."""
    on_arm = {arch.system_named(word) in gpus.ARM_SYSTEMS for word in arch.words(targets)}
    if not any(on_arm):
        return ()
    return (ARM64,) if all(on_arm) else ALL


def parse(text: str) -> tuple[Platform, ...]:
    names = {name: p for p in ALL for name in (p.name, p.machine)}
    found = set()
    for word in re.split(r"[\s,;]+", text.strip(" ,;").lower()):
        name = word.removeprefix("linux/").removesuffix("/v8")
        if name not in names:
            raise BadInput(f"Unknown platform {word!r}.", f"Use {AMD64.docker} or {ARM64.docker}.")
        found.add(names[name])
    return tuple(sorted(found, key=lambda platform: platform.docker))
