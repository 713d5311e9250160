"""Runs a command on a simulated GPU, and judges what happened."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.gpus import BY_ARCH, Gpu
from imgprobe.masking import mask
from imgprobe.simulation import simulator, text, verdicts
from imgprobe.simulation.activity import Summary

_SECONDS_TO_STOP = 30


@dataclass(frozen=True)
class SimulationRequest:
    """Asks for a command to be run on simulated GPUs of one architecture."""

    arch: str
    count: int
    words: list[str]
    system: str | None = None
    """The user named this one of the architecture's GPUs."""
    steps: int | None = None
    """The command is ended, with a pass, after this many optimizer steps."""

    @property
    def gpu(self) -> Gpu:
        gpu = BY_ARCH[self.arch]
        return replace(gpu, names=(self.system,)) if self.system else gpu


def run_and_judge(request: SimulationRequest, environment: Mapping[str, str] = os.environ) -> list[Finding]:
    """Print what happened to standard error. The first finding is the verdict, and has the command's exit status."""
    status, summary = run_command(request.words, request.gpu, request.count, environment)
    print(f"\n{text.describe(summary)}\n", file=sys.stderr, flush=True)
    found = verdicts.judge(summary, status, subject=os.path.basename(request.words[0]))
    return [replace(finding, message=mask(finding.message, environment)) for finding in found]


def run_command(
    command: Sequence[str], gpu: Gpu, count: int = 1, environment: Mapping[str, str] = os.environ
) -> tuple[int, Summary]:
    """Run with this process's input and output. The status is a shell's: 128 and its number for a signal."""
    with (
        tempfile.TemporaryDirectory(prefix="imgtool-") as scratch,
        simulator.simulate(gpu, count, Path(scratch), inherited=environment) as simulation,
    ):
        try:
            process = subprocess.Popen(command, env={**environment, **simulation.environment})
        except OSError as error:
            raise BadInput(
                f"{command[0]} cannot be started: {error.strerror}.", "Check the command's name and PATH."
            ) from error
        try:
            status = process.wait()
        except KeyboardInterrupt:
            _stop(process)
            raise
        return (status if status >= 0 else 128 - status), simulation.summary()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Let a launcher such as torchrun end its own ranks."""
    process.send_signal(signal.SIGTERM)
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()
