"""One command on several simulated GPUs and with several settings, and the table of what fits."""

import itertools
import math
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.report.progress import Watcher
from imgprobe.simulation.execution import SimulationRequest
from imgprobe.simulation.memory_use import gibibytes

MOST_RUNS = 64
STEPS = 4
"""Each run ends after this many optimizer steps by default. Megatron captures its CUDA graphs after the third."""


@dataclass(frozen=True, eq=False)
class Trial:
    request: SimulationRequest
    settings: Mapping[str, str]

    @property
    def gpu(self) -> str:
        return self.request.gpu.names[0]

    @property
    def row(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.settings.items())

    @property
    def title(self) -> str:
        return f"{self.gpu} {self.row}".strip()


def of(requests: Sequence[SimulationRequest], tried: Sequence[str]) -> list[Trial]:
    """Each of `tried` is NAME=A,B,C. Every combination of their values is run on each GPU."""
    choices: dict[str, list[str]] = {}
    for text in tried:
        name, _, listed = text.partition("=")
        values = [each.strip() for each in listed.split(",")]
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not all(values):
            raise BadInput(f"--try {text} is not a variable's name and its values.", "Write it as --try MBS=1,2,4.")
        choices[name] = list(dict.fromkeys([*choices.get(name, ()), *values]))
    if (count := len(requests) * math.prod(map(len, choices.values()))) > MOST_RUNS:
        raise BadInput(f"That would be {count} runs, and the limit is {MOST_RUNS}.", "Name fewer GPUs or values.")
    settings = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    return [Trial(_with(request, each), each) for request in requests for each in settings]


def _with(request: SimulationRequest, settings: Mapping[str, str]) -> SimulationRequest:
    """The shell's own ${NAME} is left to the shell."""
    if not settings:
        return request
    words = [re.sub(r"(?<!\$)\{(\w+)\}", lambda name: settings.get(name[1], name[0]), word) for word in request.words]
    return replace(request, words=words, steps=request.steps or STEPS, variables=dict(settings))


class Snapshots(Watcher):
    """Where there are several trials, each snapshot's name says which it is from."""

    def __init__(self, watcher: Watcher, trial: Trial, every: Sequence[Trial]) -> None:
        self._watcher = watcher
        self._prefix = (
            re.sub(r"[^\w.=]+", "-", f"memory {trial.title}"[:200], flags=re.ASCII) if every[1:] else "memory"
        )

    def snapshot(self, name: str, content: bytes) -> None:
        self._watcher.snapshot(self._prefix + name.removeprefix("memory"), content)


def interruption(found: Sequence[Finding]) -> int:
    """Return the run's status if a signal asked it to stop, and otherwise 0."""
    status = int(_verdict(found).details.exit_status or 0)
    return status if status - 128 in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) else 0


def _verdict(found: Sequence[Finding]) -> Finding:
    return next((each for each in found if each.id == "simulate.run"), found[0])


def findings(results: Mapping[Trial, Sequence[Finding]]) -> Iterator[Finding]:
    """A setting that is too large is an answer and no failure, as long as another one works on that GPU."""
    served = {trial.gpu for trial, found in results.items() if _verdict(found).status == "pass"}
    for trial, found in results.items():
        for finding in found:
            if finding.status == "fail" and finding.details.fit == "does not fit" and trial.gpu in served:
                finding = replace(finding, status="warn")
            yield replace(finding, subject=f"{finding.subject} ({trial.title})")


def _cell(verdict: Finding) -> str:
    fit, room = verdict.details.fit, verdict.details.room or 0
    if fit == "does not fit":
        return f"{gibibytes(-room)} too large" if room < 0 else "out of memory"
    if verdict.status == "fail":
        return "failed"
    if verdict.details.exit_status or not fit:
        return "not known"
    return f"{fit}, {gibibytes(room) if room > 0 else 'nothing'} left"


def table(results: Mapping[Trial, Sequence[Finding]]) -> str:
    cells = {(trial.row, trial.gpu): _cell(_verdict(found)) for trial, found in results.items()}
    rows, gpus = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    lines = [["", *gpus], *([row, *(cells.get((row, gpu), "not run") for gpu in gpus)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
