"""Ends a simulated command early: once it has taken its optimizer steps, or when a signal asks for that."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

STEPS_VARIABLE = "IMGTOOL_SIMULATION_STEPS"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Docker and most schedulers kill a job ten seconds or more after they have asked it to stop.
_SECONDS_TO_STOP = 5
# A later stage of a pipeline waits for a held one, and so is never held itself. A rank may also never step.
_QUIET_SECONDS_IF_ALL_STEPPED, _QUIET_SECONDS = 3, 60


class _Progress:
    """Follows the steps in the simulator's log, from a position in it."""

    def __init__(self, log: Path, start: int) -> None:
        self._log, self._position = log, start
        self._working: set[bytes] = set()
        self._stepped: set[bytes] = set()
        self._held: set[bytes] = set()
        self._starting: set[bytes] = set()
        self._last_event = time.monotonic()

    def is_finished(self) -> bool:
        with self._log.open("rb") as file:
            file.seek(self._position)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._position += len(line) + 1
            self._last_event = time.monotonic()
            match line.split(b"\t"):
                case [process, _, b"held", *_]:
                    self._held.add(process)
                case [process, _, b"step", taken, wanted]:
                    self._working.add(process)
                    if taken == wanted:
                        self._stepped.add(process)
                case [process, rank, b"kernel", *_] if rank != b"-1":
                    self._working.add(process)
                    self._starting.discard(rank)
                case [_, _, b"rank", rank, _]:
                    self._starting.add(rank)
        if self._starting and time.monotonic() - self._last_event < _QUIET_SECONDS:
            return False
        patience = _QUIET_SECONDS_IF_ALL_STEPPED if self._working <= self._stepped else _QUIET_SECONDS
        return bool(self._held) and (self._working <= self._held or time.monotonic() - self._last_event > patience)


def wait(process: subprocess.Popen[bytes], folder: Path, since: int = 0, signals: list[int] | None = None) -> int:
    """Wait for a command of the simulation in `folder`, and give its status as subprocess does.

    The status is 0 if it was ended after its steps. If a number appears in `signals`, it is ended by that signal.
    """
    progress = _Progress(folder / "events", since)
    while not signals:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(0.1)
        if progress.is_finished():
            # A gentler signal would make launchers print a failure, and frameworks save a checkpoint.
            _kill(process, _family_of(process.pid))
            return 0
    family = _family_of(process.pid)
    process.send_signal(signals[0])
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    _kill(process, family)
    return -signals[0]


@contextlib.contextmanager
def collecting_signals() -> Iterator[list[int]]:
    """Collect the signals that ask a program to stop, in place of acting on them."""
    received: list[int] = []
    numbers = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _family_of(ancestor: int) -> list[int]:
    """Give a process and its descendants, parents first. torchrun puts each rank in a session of its own."""
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry.name))
    family = [ancestor]
    for member in family:
        family += children.get(member, [])
    return family


def _kill(process: subprocess.Popen[bytes], family: list[int]) -> None:
    process.kill()
    for member in family[1:]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(member, signal.SIGKILL)
    process.wait()
