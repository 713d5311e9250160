"""The probes. Each module has functions that take a context and give steps, and `schedule` says which to call.

Those modules are imported only by the child process in the venv under test. The audit runs no code of a venv, and has
a package of its own.
"""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from imgprobe.errors import BadInput
from imgprobe.system.venvs import Venv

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

    def applies_to(self, venv: Venv) -> bool:
        if self.library == "triton" and venv.tritons:
            return True
        return not self.library or venv.has(self.library)

    def has_gpu_part(self, venv: Venv) -> bool:
        return bool(self.gpu_id) and (not self.gpu_library or venv.has(self.gpu_library))

    @property
    def module(self) -> str:
        return f"{__name__}.{self.name}"


AUDIT = Probe("audit")
IMPORTS = Probe("imports")
NODE = Probe("node")
MEGATRON = Probe("megatron", "megatron.core", "megatron.train")
COMMANDS = Probe("commands")
PROBES = (
    AUDIT,
    NODE,
    IMPORTS,
    Probe("toolchain", gpu_id="toolchain.torch-compile", gpu_library="torch"),
    Probe("triton", "triton", "triton.run"),
    Probe("te", "transformer_engine", "te.run"),
    MEGATRON,
    COMMANDS,
)
NAMES = tuple(probe.name for probe in PROBES)


def select(names: Sequence[str]) -> list[Probe]:
    for name in names:
        if name not in NAMES:
            close = "".join(f"Did you mean {each}? " for each in difflib.get_close_matches(name.lower(), NAMES, n=1))
            raise BadInput(f"Unknown probe {name!r}.", f"{close}Give --probe once for each of: {', '.join(NAMES)}.")
    return [probe for probe in PROBES if not names or probe.name in names]
