"""Supervises a probe's child process. A crash or a hang becomes a finding, and a new child takes the next step."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from imgprobe import known_errors
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.harness.steps import Outcome
from imgprobe.masking import mask
from imgprobe.report.progress import Watcher
from imgprobe.system import child
from imgprobe.system.venvs import Venv

_LOG_TAIL = 3000
# A step that prints without end must not exhaust the memory.
_MOST_READ = 16 << 20
# Compilers' caches would answer for an earlier assembler, and a read-only image has nowhere else for them.
FRESH_FOLDERS = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Task:
    probe: str
    module: str
    function: str
    venv: Venv
    gpus: tuple[Gpu, ...]
    env: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    part: str = ""
    """Tells it from the probe's other tasks in the venv."""

    @property
    def sees(self) -> dict[str, str]:
        """Every variable that it, or a command that it starts, could print."""
        return {**os.environ, **self.env, **self.options.get("env", {})}

    @property
    def log_name(self) -> str:
        where = self.gpus[0].sm if self.env.get("CUDA_VISIBLE_DEVICES") else ""
        words = re.findall(r"[A-Za-z0-9_]+", f"{self.probe} {self.part} {where} {self.venv.root[-80:]}")
        return "-".join(words) + ".log"


@dataclass(frozen=True)
class Runner:
    scratch: Path
    time_limit: float
    """For each step."""
    watcher: Watcher
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, task: Task) -> list[Finding]:
        findings: list[Finding] = []
        more = True
        while more and not self.cancelled.is_set():
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder, open(Path(folder, "log"), "ab+") as log:
                try:
                    more = self._attempt(task, findings, folder, log)
                finally:
                    self.watcher.log(task.log_name, mask(_read(log, 0), task.sees))
        return findings

    def _attempt(self, task: Task, findings: list[Finding], folder: str, log: IO[bytes]) -> bool:
        """Add the findings of one child. Returns whether steps may remain."""
        remedy = "See the `imports` findings, and the end of the log in this one's evidence."
        between = Finding(f"{task.probe}.start", "fail", None, "read", task.venv.root, "Preparing the probe", remedy)
        current, log_start, began, status = between, 0, time.monotonic(), None
        env = task.sees

        def record(outcome: Outcome, log_end: int | None = None) -> None:
            finding = _concluded(current, outcome, _read(log, log_start, log_end), env)
            finding.evidence.update(seconds=round(time.monotonic() - began, 2), log_name=task.log_name)
            findings.append(finding)
            self.watcher.finding(finding)

        with _child(task, len(findings), folder, log, self.time_limit) as (process, events):
            try:
                for kind, value, log_size in self._events(process, events):
                    if kind == "finished":
                        return False
                    if kind == "status":
                        if status != (status := value):
                            self.watcher.status(f"{current.id} {current.arch or ''}  {status}")
                        continue
                    if kind == "begin":
                        id, arch, level, doing, remedy, evidence, subject = value
                        current = Finding(id, "fail", arch, level, subject or task.venv.root, doing, remedy, evidence)
                        self.watcher.status(mask(doing, env))
                    else:
                        record(Outcome(**value), log_size)
                        current = between
                    log_start, began = log_size, time.monotonic()
                if self.cancelled.is_set():
                    return False
                ending = child.ending(process.wait(self.time_limit))
                said = child.telling_line(mask(_read(log, log_start), env)[-_LOG_TAIL:])
                what = f"aborted ({ending}): {said or 'it printed nothing'}"
            except (TimeoutError, subprocess.TimeoutExpired):
                what = f"was stopped after {self.time_limit:g} s"
                current = replace(current, remedy="On a slow machine, raise --timeout. " + (current.remedy or ""))
        record(Outcome(f"{current.message} {what}", "fail"))
        return current.id != between.id

    def _events(self, process: subprocess.Popen[bytes], pipe: int) -> Iterator[Any]:
        pending = b""
        deadline = time.monotonic() + self.time_limit
        while not self.cancelled.is_set():
            # A grandchild may hold the pipe open after the child has died.
            dead = process.poll() is not None
            if select.select([pipe], [], [], 0.1)[0]:
                if not (data := os.read(pipe, 1 << 16)):
                    return
                *lines, pending = (pending + data).split(b"\n")
                yield from map(json.loads, lines)
                deadline = time.monotonic() + self.time_limit
            elif dead:
                return
            elif time.monotonic() > deadline:
                raise TimeoutError


def _concluded(begun: Finding, outcome: Outcome, log: str, env: Mapping[str, str]) -> Finding:
    evidence = {**begun.evidence, **outcome.evidence}
    message, remedy = mask(outcome.message, env), outcome.remedy
    if outcome.status == "fail":
        remedy = remedy or begun.remedy
        if log := mask(log, env).strip():
            evidence["log"] = log[-_LOG_TAIL:]
        if known := known_errors.recognise(f"{message}\n{log}"):
            evidence["known_error"] = known.name
            # A compile step's own words are the more exact, and a step on the CPU has no quarrel with the driver.
            if begun.level == "ran-on-gpu" or begun.probe == "commands":
                message, remedy = f"{message.rstrip('.')}. {known.cause}", known.remedy
    level = "read" if outcome.status == "skip" else begun.level
    return replace(begun, status=outcome.status, level=level, message=message, remedy=remedy, evidence=evidence)


@contextlib.contextmanager
def _child(
    task: Task, done: int, folder: str, log: IO[bytes], time_limit: float
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    events, writer = os.pipe()
    request = {
        "module": task.module,
        "function": task.function,
        "venv": asdict(task.venv),
        "archs": [gpu.arch for gpu in task.gpus],
        "options": task.options,
        "time_limit": time_limit,
        "done": done,
        "events": writer,
    }
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, events)
        try:
            process = subprocess.Popen(
                child.command(task.venv.python, "imgprobe.harness.worker", request),
                cwd=folder,
                env={**os.environ, **dict.fromkeys(FRESH_FOLDERS, folder), **task.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                start_new_session=True,
            )
        finally:
            os.close(writer)
        cleanup.callback(_end_group, process)
        yield process, events


def _end_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _read(log: IO[bytes], start: int, end: int | None = None) -> str:
    end = os.fstat(log.fileno()).st_size if end is None else end
    start = max(start, end - _MOST_READ)
    return os.pread(log.fileno(), max(end - start, 0), start).decode(errors="replace")
