"""What a probe is made of: steps, each of which ends as one finding, even if it crashes or hangs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgprobe.findings import Level, Status
from imgprobe.gpus import Gpu
from imgprobe.venvs import Venv

GPU_REMEDY = (
    "If this probe's compile steps passed, suspect the node: check that `nvidia-smi` works and that the driver "
    "suits the image (CUDA 13 needs 580 or later). The evidence has the end of the log."
)


@dataclass(frozen=True)
class Context:
    venv: Venv
    gpus: tuple[Gpu, ...]
    scratch: Path


@dataclass(frozen=True)
class Outcome:
    message: str
    status: Status = "pass"
    evidence: dict[str, Any] = field(default_factory=dict)
    remedy: str | None = None
    """Replaces the step's own."""


@dataclass(frozen=True)
class Step:
    id: str
    gpu: Gpu | None
    level: Level
    doing: str
    """Begins the message if the step raises, crashes or hangs: `Compiling a matmul for sm_103`."""
    remedy: str
    run: Callable[[], Outcome]
    evidence: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def settled(cls, id: str, gpu: Gpu | None, outcome: Outcome) -> Step:
        """A step whose outcome is already known."""
        return cls(id, gpu, "read", outcome.message, outcome.remedy or "Verify again.", lambda: outcome)


class StepFailed(Exception):
    """A check inside a step did not hold. Its text may be a whole compiler log."""
