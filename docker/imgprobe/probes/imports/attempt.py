"""Imports modules in a process of their own, so that an abort or a hang is the result of that import alone."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from imgprobe.harness import reuse
from imgprobe.harness.steps import Context, cause_of
from imgprobe.harness.supervision import Deadline, ProcessLog
from imgprobe.masking import mask
from imgprobe.system import child

_POLL = 0.005
_MOST_AT_ONCE = 4
_LOG_KEPT = 2**20
# The log has this before each statement of a job that keeps going.
STARTED = "imgprobe runs: "


@dataclass
class ImportAttempt:
    error: str = ""
    """One line that says what went wrong. It is empty if every module imported."""
    details: str = ""
    """The whole text of the exception, and of those that led to it."""
    missing_module: str = ""
    frames: list[str] = field(default_factory=list)
    """The files of the traceback, outermost first."""
    loaded: list[str] = field(default_factory=list)
    """The shared libraries that the process has loaded."""
    refused: dict[str, str] = field(default_factory=dict)
    """The shared libraries that it tried to load and could not, with the loader's reason."""
    modules: list[str] = field(default_factory=list)
    """The modules that were imported or asked for, down to their second level."""
    status: int = 1
    """The process's exit status if it crashed or was stopped, which is negative for a signal."""
    failed: dict[str, str] = field(default_factory=dict)
    """The details of each module or statement that failed, in a job that keeps going."""
    reused: bool = False
    """It was made in an earlier verification, and nothing that it read has changed."""


@dataclass(frozen=True)
class ImportJob:
    modules: tuple[str, ...]
    """Each is a module's name or a whole import statement."""
    folder: str | None = None
    """A folder to search for modules too."""
    fresh: bool = False
    """It runs in a new Python, and not in a fork of this one."""
    keep_going: bool = False


class ImportPool:
    """Runs jobs a few at a time, in order and ahead of need, and gives each result when it is asked for."""

    def __init__(self, context: Context, jobs: Iterable[ImportJob], inherited: str = "") -> None:
        """`inherited` is the log of what this process read for the forks. With one, attempts are kept and reused."""
        self._context, self._inherited = context, inherited
        self._kept = {job: reuse.recall(self._key(job)) if inherited else None for job in jobs}
        self._waiting = [job for job, kept in self._kept.items() if not kept]
        self._started: dict[ImportJob, _ImportProcess] = {}
        self._width = min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)

    def result(self, job: ImportJob) -> ImportAttempt:
        if kept := self._kept.get(job):
            return ImportAttempt(**{**kept, "reused": True})
        process = self._finished(job)
        attempt = process.conclude()
        if self._inherited and not attempt.error and not attempt.failed:
            reuse.keep(self._key(job), asdict(attempt), [self._inherited, process.reads])
        return attempt

    def _key(self, job: ImportJob) -> object:
        return [self._context.venv.root, "torch" in sys.modules, asdict(job)]

    def _finished(self, job: ImportJob) -> _ImportProcess:
        if job not in self._started:
            # The jobs before it were done by an earlier worker, or are no longer wanted.
            later = self._waiting[self._waiting.index(job) + 1 :] if job in self._waiting else self._waiting
            self._waiting = [job, *later]
        reported = time.monotonic()
        while True:
            running = [process for process in self._started.values() if not process.has_ended()]
            if self._waiting and len(running) < self._width:
                following = self._waiting.pop(0)
                self._started[following] = _ImportProcess(following, self._context, bool(self._inherited))
            elif job in self._started and self._started[job] not in running:
                return self._started.pop(job)
            else:
                time.sleep(_POLL)
            if time.monotonic() - reported > 0.5:
                self._context.report(f"importing {', '.join(job.modules[:4])}")
                reported = time.monotonic()


class _ImportProcess:
    """This forks, unlike a SupervisedProcess, so that torch is not imported again for each package."""

    def __init__(self, job: ImportJob, context: Context, is_kept: bool) -> None:
        self.reads = reuse.new_log() if is_kept else ""
        folder = Path(tempfile.mkdtemp(dir=context.scratch))
        self._log, self._answer = folder / "log", folder / "answer"
        self._log.touch()
        self._deadline = Deadline(context.time_limit)
        self._status: int | None = None
        self._hung = False
        sys.stdout.flush()
        self._pid = os.fork()
        if self._pid == 0:
            log = os.open(self._log, os.O_WRONLY | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            if self.reads:
                os.environ[reuse.READS] = self.reads
            if job.fresh:
                request = [job.modules, job.folder, job.keep_going, str(self._answer)]
                os.execv(sys.executable, child.command(sys.executable, __name__, request))
            _report(job.modules, job.folder, job.keep_going, str(self._answer))

    def has_ended(self) -> bool:
        if self._status is None:
            ended, status = os.waitpid(self._pid, os.WNOHANG)
            if ended:
                self._status = os.waitstatus_to_exitcode(status)
            elif self._deadline.has_passed:
                self._hung = True
                os.kill(self._pid, signal.SIGKILL)
        return self._status is not None

    def conclude(self) -> ImportAttempt:
        """Passes on what the process printed, which belongs in this step's part of the log."""
        log = mask(ProcessLog(self._log).read(most=_LOG_KEPT), os.environ)
        print(log, end="", flush=True)
        if self._hung:
            error = f"it hung, and was stopped after {self._deadline.seconds:g} s"
            return ImportAttempt(error, log.rpartition(STARTED)[2] if STARTED in log else "", status=-signal.SIGTERM)
        if self._status == 0 and self._answer.exists():
            return ImportAttempt(**json.loads(self._answer.read_text()))
        said = child.telling_line(log) or "it printed nothing"
        return ImportAttempt(f"it aborted ({child.ending(self._status or 0)}): {said}", log, status=self._status or 1)


def _report(modules: Sequence[str], folder: str | None, keep_going: bool, answer: str) -> NoReturn:
    """It never returns into the code of the process that it was forked from."""
    status = 1
    try:
        if folder:
            sys.path.append(folder)
        Path(answer).write_text(json.dumps(asdict(_import_each(modules) if keep_going else _import(modules))))
        status = 0
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def load(module: str) -> None:
    if " " in module:
        exec(module, {})
    else:
        importlib.import_module(module)


def _import_each(modules: Sequence[str]) -> ImportAttempt:
    del sys.argv[1:]
    attempt = ImportAttempt()
    for module in modules:
        print(f"\n{STARTED}{module}", flush=True)
        try:
            load(module)
        except BaseException as error:
            attempt.failed[module] = _failed(error).details
    return attempt


def _import(modules: Sequence[str]) -> ImportAttempt:
    tried: set[str] = set()
    asked: set[str] = set()

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import":
            asked.add(arguments[0])
            if arguments[1]:  # Only an extension module's event has a file.
                tried.add(str(arguments[1]))
        elif event == "ctypes.dlopen" and os.path.isabs(str(arguments[0])):
            tried.add(str(arguments[0]))

    sys.addaudithook(watch)
    # Some packages read the command line as they are imported.
    del sys.argv[1:]
    attempt = ImportAttempt()
    try:
        for module in modules:
            load(module)
    except BaseException as error:
        traceback.print_exc()
        attempt = _failed(error)
    attempt.loaded = _loaded_libraries()
    for path in sorted(tried):
        if os.path.isfile(path) and os.path.realpath(path) not in attempt.loaded:
            # A package may replace the loader's error with its own, or carry on without the library.
            try:
                ctypes.CDLL(path)
            except OSError as error:
                attempt.refused[os.path.realpath(path)] = str(error)
    attempt.modules = sorted({".".join(name.split(".")[:2]) for name in (*sys.modules, *asked)})
    return attempt


def _failed(error: BaseException) -> ImportAttempt:
    chain: list[BaseException] = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    frames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    return ImportAttempt(cause_of(error), mask("\n".join(map(str, chain)), os.environ), missing or "", frames)


def _loaded_libraries() -> list[str]:
    return sorted(set(re.findall(r" (/.*\.so[.0-9]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)))


if __name__ == "__main__":
    _report(*json.loads(sys.argv[1]))
