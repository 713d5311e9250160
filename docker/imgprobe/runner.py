"""Supervises a probe's child process. A crash or a hang becomes a finding, and a new child takes the next step."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from imgprobe import child
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.steps import Outcome
from imgprobe.venvs import Venv

_LOG_TAIL = 3000
# Compilers' caches would answer for an earlier assembler, and a read-only image has nowhere else for them.
_FRESH_FOLDERS = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Task:
    probe: str
    module: str
    function: str
    venv: Venv
    gpus: tuple[Gpu, ...]
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Runner:
    scratch: Path
    time_limit: float
    """For each step."""
    on_finding: Callable[[Finding], None]
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, task: Task) -> list[Finding]:
        findings: list[Finding] = []
        more = True
        while more and not self.cancelled.is_set():
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder, open(Path(folder, "log"), "ab+") as log:
                more = self._attempt(task, findings, folder, log)
        return findings

    def _attempt(self, task: Task, findings: list[Finding], folder: str, log: IO[bytes]) -> bool:
        """Add the findings of one child. Returns whether steps may remain."""
        remedy = "See the `imports` findings, and the end of the log in this one's evidence."
        between = Finding(f"{task.probe}.start", "fail", None, "read", task.venv.root, "Preparing the probe", remedy)
        current, log_start = between, 0

        def record(outcome: Outcome, log_end: int | None = None) -> None:
            evidence = {**current.evidence, **outcome.evidence}
            if outcome.status == "fail" and (tail := _tail(log, log_start, log_end)):
                evidence["log"] = tail
            finding = replace(
                current,
                status=outcome.status,
                level="read" if outcome.status == "skip" else current.level,
                message=outcome.message,
                remedy=outcome.remedy or (current.remedy if outcome.status == "fail" else None),
                evidence=evidence,
            )
            findings.append(finding)
            self.on_finding(finding)

        with _child(task, len(findings), folder, log) as (process, events):
            try:
                for kind, value, log_size in self._events(process, events):
                    if kind == "finished":
                        return False
                    if kind == "begin":
                        id, arch, level, doing, remedy, evidence = value
                        current = Finding(id, "fail", arch, level, task.venv.root, doing, remedy, evidence)
                    else:
                        record(Outcome(**value), log_size)
                        current = between
                    log_start = log_size
                if self.cancelled.is_set():
                    return False
                ending = child.ending(process.wait(self.time_limit))
                what = f"aborted ({ending}): {child.telling_line(_tail(log, log_start)) or 'it printed nothing'}"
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


@contextlib.contextmanager
def _child(task: Task, done: int, folder: str, log: IO[bytes]) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    events, writer = os.pipe()
    request = {
        "module": task.module,
        "function": task.function,
        "venv": asdict(task.venv),
        "archs": [gpu.arch for gpu in task.gpus],
        "done": done,
        "events": writer,
    }
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, events)
        try:
            process = subprocess.Popen(
                child.command(task.venv.python, "imgprobe.worker", request),
                cwd=folder,
                env={**os.environ, **dict.fromkeys(_FRESH_FOLDERS, folder), **task.env},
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


def _tail(log: IO[bytes], start: int, end: int | None = None) -> str:
    end = os.fstat(log.fileno()).st_size if end is None else end
    start = max(start, end - _LOG_TAIL)
    return os.pread(log.fileno(), end - start, start).decode(errors="replace").strip()
