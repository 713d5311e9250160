"""What a probe is made of: steps, each of which ends as one finding, even if it crashes or hangs."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from imgprobe.findings import Status
from imgprobe.gpus import Gpu
from imgprobe.masking import mask
from imgprobe.system import child
from imgprobe.system.venvs import Venv

# The harness turns "ran" into a finding's level, since only it knows where the step ran.
StepKind = Literal["read", "compiled", "ran"]

GPU_REMEDY = (
    "If this probe's compile steps passed, suspect the node: check that `nvidia-smi` works and that the driver "
    "suits the image (CUDA 13 needs 580 or later). The evidence has the end of the log."
)


@dataclass(frozen=True)
class Context:
    venv: Venv
    gpus: tuple[Gpu, ...]
    scratch: Path
    options: dict[str, Any]
    time_limit: float
    report: Callable[[str], None]
    """Says what the step is doing. It puts off the time limit, so the caller must keep one of its own."""


@dataclass(frozen=True)
class Outcome:
    message: str
    status: Status = "pass"
    evidence: dict[str, Any] = field(default_factory=dict)
    remedy: str | None = None
    """This replaces the step's own remedy."""


@dataclass(frozen=True)
class Step:
    id: str
    gpu: Gpu | None
    kind: StepKind
    doing: str
    """Begins the message if the step raises, crashes or hangs: `Compiling a matmul for sm_103`."""
    remedy: str
    run: Callable[[], Outcome]
    evidence: dict[str, Any] = field(default_factory=dict)
    subject: str = ""
    """This is empty if the subject is the venv."""

    @classmethod
    def settled(cls, id: str, gpu: Gpu | None, outcome: Outcome, subject: str = "") -> Step:
        """Makes a step whose outcome is already known."""
        remedy = outcome.remedy or "Verify again."
        return cls(id, gpu, "read", outcome.message, remedy, lambda: outcome, subject=subject)


class StepFailed(Exception):
    """A check inside a step failed. Its text may be a whole compiler log."""

    def __init__(self, text: str, remedy: str | None = None) -> None:
        super().__init__(text)
        self.remedy = remedy


class ProcessLost(StepFailed):
    """A process that the step started has died or was stopped. `status` is its exit status, negative for a signal."""

    def __init__(self, text: str, status: int, remedy: str | None = None) -> None:
        super().__init__(text, remedy)
        self.status = status


class Unsupported(Exception):
    """A library here lacks what the step needs, which makes it a skip. Its text is the reason."""


def cause_of(error: BaseException) -> str:
    text = mask(
        str(error) if isinstance(error, StepFailed) else f"{type(error).__name__}: {str(error).strip()}", os.environ
    )
    # CUDA's errors name the cause first and follow it with general advice; compilers' logs bury it.
    cause = child.telling_line(text, otherwise=text.strip().partition("\n")[0])
    origin = error
    while origin.__cause__:
        origin = origin.__cause__
    if origin is error or str(origin) in str(error):
        return cause
    return f"{cause}, from {type(origin).__name__}: {child.telling_line(mask(str(origin), os.environ))}"
