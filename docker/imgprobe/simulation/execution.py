"""Runs a command on a simulated GPU, and judges what happened."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.gpus import BY_ARCH, Gpu
from imgprobe.masking import mask
from imgprobe.report.progress import Watcher
from imgprobe.simulation import ending, simulator, text, verdicts, world
from imgprobe.simulation.activity import Summary

# These run the command that follows their own options.
_WRAPPERS = ("chrt", "env", "ionice", "nice", "nohup", "numactl", "setsid", "stdbuf", "taskset", "time", "timeout")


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
    world_size: int | None = None
    """The job has this many ranks, and `count` GPUs in each machine."""
    ranks: Sequence[int] = ()
    """These run even if another could stand in for them."""
    variables: Mapping[str, str] = field(default_factory=dict)
    wants_snapshots: bool = False

    @property
    def gpu(self) -> Gpu:
        gpu = BY_ARCH[self.arch]
        return replace(gpu, names=(self.system,)) if self.system else gpu


def run_and_judge(
    request: SimulationRequest, environment: Mapping[str, str] = os.environ, watcher: Watcher | None = None
) -> list[Finding]:
    """Print what happened to standard error. The first finding is the verdict, and has the command's exit status."""
    environment = {**environment, **request.variables}
    settings = {
        ending.STEPS_VARIABLE: str(request.steps or ""),
        world.RANKS_VARIABLE: " ".join(map(str, request.ranks)),
    }
    if request.wants_snapshots:
        settings["IMGTOOL_SIMULATION_SNAPSHOT"] = "1"
    status, summary = run_command(
        request.words, request.gpu, request.count, {**environment, **settings}, request.world_size, watcher
    )
    # The terminal may have hung up, and the findings can still reach a report.
    with contextlib.suppress(OSError):
        print(f"\n{text.describe(summary)}\n", file=sys.stderr, flush=True)
    found = verdicts.judge(summary, status, _subject(request.words, environment))
    return [replace(finding, message=mask(finding.message, environment)) for finding in found]


def _subject(words: Sequence[str], environment: Mapping[str, str]) -> str:
    programs = (word for word in words if shutil.which(word, path=environment.get("PATH")))
    return next((name for name in map(os.path.basename, programs) if name not in _WRAPPERS), os.path.basename(words[0]))


def run_command(
    words: Sequence[str],
    gpu: Gpu,
    count: int = 1,
    environment: Mapping[str, str] = os.environ,
    world_size: int | None = None,
    watcher: Watcher | None = None,
) -> tuple[int, Summary]:
    """Run with this process's input and output. The status is a shell's: 128 and its number for a signal.

    A signal that asks this process to stop ends the command, and what happened until then is still returned.
    """
    with (
        tempfile.TemporaryDirectory(prefix="imgtool-") as scratch,
        simulator.simulate(gpu, count, Path(scratch), inherited=environment) as simulation,
        ending.collecting_signals() as signals,
    ):
        try:
            command = world.command_for(words, world_size, count, environment) if world_size else words
            process = subprocess.Popen(
                command, env={ending.STEPS_VARIABLE: "", **environment, **simulation.environment}
            )
        except OSError as error:
            raise BadInput(
                f"{words[0]} cannot be started: {error.strerror}.", "Check the command's name and PATH."
            ) from error
        status = ending.wait(process, simulation.folder, signals=signals)
        for path in sorted(simulation.folder.glob("memory*.pickle")):
            (watcher or Watcher()).snapshot(path.name, path.read_bytes())
        return (status if status >= 0 else 128 - status), simulation.summary()
