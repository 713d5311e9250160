"""The names of the probes, in the order of a report, and what each needs of a venv."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean

DEFAULT_TIMEOUT = 300


@dataclass(frozen=True)
class Probe:
    name: str
    library: str | None = None
    """The module that a venv must have for the probe to apply."""
    gpu_id: str = ""
    """The finding that stands for its GPU part."""
    gpu_library: str | None = None
    """The module that a venv must have for the GPU part to apply."""

    @property
    def module(self) -> str:
        return f"imgprobe.probes.{self.name}"


AUDIT = Probe("audit")
IMPORTS = Probe("imports")
NODE = Probe("node")
MEGATRON = Probe("megatron", "megatron.core", "megatron.train")
COMMANDS = Probe("commands")
SIMULATE = Probe("simulate")
TOOLCHAIN = Probe("toolchain", gpu_id="toolchain.torch-compile", gpu_library="torch")
TRITON = Probe("triton", "triton", "triton.run")
TE = Probe("te", "transformer_engine", "te.run")
PROBES = (
    AUDIT,
    NODE,
    IMPORTS,
    TOOLCHAIN,
    TRITON,
    TE,
    MEGATRON,
    COMMANDS,
    SIMULATE,
)
NAMES = tuple(probe.name for probe in PROBES)


def select(names: Sequence[str]) -> list[Probe]:
    for name in names:
        if name not in NAMES:
            close = did_you_mean(name.lower(), NAMES)
            raise BadInput(f"Unknown probe {name!r}.", f"{close}Give --probe once for each of: {', '.join(NAMES)}.")
    return [probe for probe in PROBES if not names or probe.name in names]
