"""Supervises a probe's child process. A crash or a hang becomes a finding, and a new child takes the next step."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from imgprobe import known_errors, probe_list
from imgprobe.errors import MachineLacks
from imgprobe.findings import Finding, Level
from imgprobe.gpus import Gpu
from imgprobe.harness import reuse
from imgprobe.harness.steps import Outcome, StepKind
from imgprobe.harness.supervision import Deadline, ProcessLog, SupervisedProcess
from imgprobe.masking import mask
from imgprobe.report.progress import Watcher
from imgprobe.simulation import library, simulator
from imgprobe.system import child
from imgprobe.system.venvs import Venv

_LOG_TAIL = 3000
_UNPACKING = threading.Lock()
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
    """This distinguishes it from the probe's other tasks in the venv."""
    simulated_gpus: int = 0
    """How many of its one target the simulator gives it."""

    @property
    def sees(self) -> dict[str, str]:
        """Every environment variable that it, or a command that it starts, could print."""
        return {**os.environ, **self.env, **self.options.get("env", {})}

    @property
    def on_gpu(self) -> bool:
        return bool(self.env.get("CUDA_VISIBLE_DEVICES"))

    def level_of(self, kind: StepKind) -> Level:
        """A probe says only that a step runs code. Where it ran follows from the GPUs that the task was given."""
        if kind != "ran":
            return kind
        if self.simulated_gpus:
            return "simulated"
        return "ran-on-gpu" if self.on_gpu else "ran-on-cpu"

    @property
    def log_name(self) -> str:
        where = self.gpus[0].sm if self.on_gpu or self.simulated_gpus else ""
        words = re.findall(r"[A-Za-z0-9_]+", f"{self.probe} {self.part} {where} {self.venv.root[-80:]}")
        return "-".join(words) + ".log"


@dataclass(frozen=True)
class Runner:
    scratch: Path
    time_limit: float
    """The limit applies to each step."""
    watcher: Watcher
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, task: Task) -> list[Finding]:
        # A GPU can go bad, and a user's command may read anything.
        if not reuse.is_on() or task.on_gpu or "run" in task.options:
            return self._run(task)
        if task.probe == probe_list.IMPORTS.name:
            # It keeps the result of each import on its own.
            return self._run(replace(task, env={**task.env, reuse.READS: reuse.new_log()}))
        key = asdict(replace(task, venv=replace(task.venv, packages={})))
        if (kept := reuse.recall(key)) is not None:
            return reuse.as_reused(kept)
        log = reuse.new_log()
        found = self._run(replace(task, env={**task.env, reuse.READS: log}))
        # On the simulator, a warning may stand for a crash or a time limit.
        doubtful = ("fail", "warn") if task.simulated_gpus else ("fail",)
        if not self.cancelled.is_set() and not any(each.status in doubtful for each in found):
            reuse.keep(key, [asdict(each) for each in found], [log])
        return found

    def _run(self, task: Task) -> list[Finding]:
        findings: list[Finding] = []
        more = True
        while more and not self.cancelled.is_set():
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder, contextlib.ExitStack() as cleanup:
                env = {**dict.fromkeys(FRESH_FOLDERS, folder), **task.env}
                if task.simulated_gpus:
                    gpu = task.gpus[0]
                    try:
                        cache = self._kept_simulator(task.sees) if reuse.is_on() else None
                        simulation = simulator.simulate(
                            gpu, task.simulated_gpus, self.scratch, inherited=task.sees, cache=cache
                        )
                        env.update(cleanup.enter_context(simulation).environment)
                    except MachineLacks as error:
                        return [_cannot_simulate(task, error)]
                log = ProcessLog(Path(folder, "log"))
                log.path.touch()
                try:
                    more = self._attempt(task, findings, folder, log, env)
                finally:
                    self.watcher.log(task.log_name, mask(log.read(), task.sees))
        return findings

    def _kept_simulator(self, env: Mapping[str, str]) -> Path:
        """Compiling it would take longer than all else that is verified after an edit."""
        cache = self.scratch / "simulator"
        with _UNPACKING:
            if cache.exists():
                return cache
            cache.mkdir()
            if kept := reuse.recall("the simulator"):
                library.unpack(kept, cache)
            else:
                reuse.keep("the simulator", library.pack(library.build(cache, env)), [])
        return cache

    def _attempt(
        self, task: Task, findings: list[Finding], folder: str, log: ProcessLog, added: Mapping[str, str]
    ) -> bool:
        """Add the findings of one child. Returns whether steps may remain."""
        remedy = "See the `imports` findings, and the end of the log in this one's evidence."
        between = Finding(f"{task.probe}.start", "fail", None, "read", task.venv.root, "Preparing the probe", remedy)
        current, log_start, began, status = between, 0, time.monotonic(), None
        env = task.sees

        def record(outcome: Outcome, log_end: int | None = None) -> None:
            finding = _concluded(current, outcome, log.read(log_start, log_end), env)
            finding.evidence.update(seconds=round(time.monotonic() - began, 2), log_name=task.log_name)
            findings.append(finding)
            self.watcher.finding(finding)

        with _child(task, len(findings), folder, log, added, self.time_limit) as (process, events):
            try:
                for kind, value, log_size in self._events(process, events):
                    if kind == "finished":
                        return False
                    if kind == "status":
                        if value != status:
                            status = value
                            self.watcher.status(f"{current.id} {current.arch or ''}  {status}")
                        continue
                    if kind == "begin":
                        id, arch, step_kind, doing, remedy, evidence, subject = value
                        level = task.level_of(step_kind)
                        current = Finding(id, "fail", arch, level, subject or task.venv.root, doing, remedy, evidence)
                        self.watcher.status(mask(doing, env))
                    else:
                        record(Outcome(**value), log_size)
                        current = between
                    log_start, began = log_size, time.monotonic()
                if self.cancelled.is_set():
                    return False
                ending = child.ending(process.wait(self.time_limit))
                said = child.telling_line(mask(log.read(log_start), env)[-_LOG_TAIL:])
                what = f"aborted ({ending}): {said or 'it printed nothing'}"
            except TimeoutError:
                what = f"was stopped after {self.time_limit:g} s"
                current = replace(current, remedy="On a slow machine, raise --timeout. " + (current.remedy or ""))
        if task.simulated_gpus:
            # The simulator may itself be what crashed or was slow.
            current = replace(current, arch=task.gpus[0].arch)
            record(Outcome(f"{current.message} {what}", "warn", remedy="Run it on a real GPU to find out."))
        else:
            record(Outcome(f"{current.message} {what}", "fail", {"ended_early": True}))
        return current.id != between.id

    def _events(self, process: SupervisedProcess, pipe: int) -> Iterator[Any]:
        pending = b""
        deadline = Deadline(self.time_limit)
        while not self.cancelled.is_set():
            # A grandchild may keep the pipe open after the child has died.
            dead = process.status is not None
            if select.select([pipe], [], [], 0.1)[0]:
                if not (data := os.read(pipe, 1 << 16)):
                    return
                *lines, pending = (pending + data).split(b"\n")
                yield from map(json.loads, lines)
                deadline.restart()
            elif dead:
                return
            elif deadline.has_passed:
                raise TimeoutError


def _cannot_simulate(task: Task, error: MachineLacks) -> Finding:
    message = f"Nothing was simulated. {error.cause}"
    arch = task.gpus[0].arch
    return Finding("simulate.start", "skip", arch, "read", task.venv.root, message, error.next_step, {"lacks": message})


def _concluded(begun: Finding, outcome: Outcome, log: str, env: Mapping[str, str]) -> Finding:
    evidence = {**begun.evidence, **outcome.evidence}
    message, remedy = mask(outcome.message, env), outcome.remedy
    if outcome.status == "fail":
        remedy = remedy or begun.remedy
        if log := mask(log, env).strip():
            evidence["log"] = log[-_LOG_TAIL:]
        if known := known_errors.recognise(f"{message}\n{log}"):
            evidence["known_error"] = known.name
            # A compile step's own message is more exact, and a driver error cannot explain a step on the CPU.
            if begun.level == "ran-on-gpu" or begun.probe == "commands":
                message, remedy = f"{message.rstrip('.')}. {known.cause}", known.remedy
        elif begun.level in ("ran-on-gpu", "simulated") and (known := known_errors.of_build(message)):
            evidence["known_error"], remedy = known.name, known.remedy
    level = "read" if outcome.status == "skip" else begun.level
    return replace(begun, status=outcome.status, level=level, message=message, remedy=remedy, evidence=evidence)


@contextlib.contextmanager
def _child(
    task: Task, done: int, folder: str, log: ProcessLog, env: Mapping[str, str], time_limit: float
) -> Iterator[tuple[SupervisedProcess, int]]:
    events, writer = os.pipe()
    request = {
        "module": task.module,
        "function": task.function,
        "venv": asdict(task.venv),
        "gpus": [[gpu.arch, gpu.names] for gpu in task.gpus],
        "options": task.options,
        "time_limit": time_limit,
        "done": done,
        "events": writer,
    }
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, events)
        try:
            process = SupervisedProcess(
                task.venv.python,
                "imgprobe.harness.worker",
                request,
                log,
                env,
                folder=folder,
                pass_fds=[writer],
                own_session=True,
            )
        finally:
            os.close(writer)
        with process:
            yield process, events
