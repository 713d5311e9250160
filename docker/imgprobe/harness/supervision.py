"""Starts, watches and stops the child processes that run a venv's code: workers, ranks and imports."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgprobe.system import child

# A process that prints without end must not exhaust the memory.
_MOST_READ = 16 << 20


class Deadline:
    """A time limit that starts again whenever the process shows progress."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._end = time.monotonic() + self.seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self._end


@dataclass(frozen=True)
class ProcessLog:
    """The file that receives a process's standard output and standard error."""

    path: Path

    def read(self, start: int = 0, end: int | None = None, most: int = _MOST_READ) -> str:
        """Returns the text between two offsets, or only its last `most` bytes if it is longer."""
        if end is None:
            end = self.path.stat().st_size
        start = max(start, end - most)
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), max(end - start, 0), start).decode(errors="replace")


class SupervisedProcess:
    """One of imgprobe's modules, running under some Python. Leaving the `with` block kills it."""

    def __init__(
        self,
        python: str,
        module: str,
        request: object,
        log: ProcessLog,
        env: Mapping[str, str],
        *,
        folder: str | None = None,
        pass_fds: Sequence[int] = (),
        own_session: bool = False,
    ) -> None:
        """`env` is added to this process's. With `own_session`, whatever it starts is killed along with it."""
        self.log = log
        self._own_session = own_session
        # The file is opened for reading too, since the `commands` probe reads back what it has printed.
        with log.path.open("ab+") as file:
            self._process = subprocess.Popen(
                child.command(python, module, request),
                cwd=folder,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                pass_fds=pass_fds,
                start_new_session=own_session,
            )

    def __enter__(self) -> SupervisedProcess:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    @property
    def status(self) -> int | None:
        """The exit status, which is negative for a signal, or None while it runs."""
        return self._process.poll()

    def wait(self, seconds: float) -> int:
        """Returns the exit status. Raises TimeoutError if it is still running after that long."""
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        if self._own_session:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        else:
            self._process.kill()
        self._process.wait()
