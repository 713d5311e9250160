"""What is told while probes run: findings, what is going on now, and logs. It can travel as lines of standard error."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from imgprobe.findings import Finding
from imgprobe.report import curves
from imgprobe.report.summary import printable

_STATUS = "imgprobe-status: "
_LOG = "imgprobe-log: "
# Launchers cut longer lines: srun does at 1024 bytes.
_CHUNK = 510


class Watcher:
    """This one ignores everything. Its methods are called from several threads."""

    def finding(self, finding: Finding) -> None:
        if finding.id == "imports.package" and finding.status in ("pass", "skip"):
            # A large venv has over a hundred of these.
            return
        curve = curves.curve(curves.numbers(finding.evidence, "losses"))
        self.line(f"  {finding.status:4}  {finding.id:28} {finding.arch or '':4}  {finding.subject}  {curve}".rstrip())

    def line(self, text: str) -> None:
        pass

    def status(self, text: str) -> None:
        pass

    def log(self, name: str, text: str) -> None:
        """More of the log of this name."""

    def receive(self, line: str) -> bool:
        """Act on a line that a Sender wrote. Returns whether it was one."""
        if re.match(r"  (pass|warn|fail|skip)  ", line):
            self.line(line)
        elif line.startswith(_STATUS):
            self.status(line.removeprefix(_STATUS))
        elif match := re.fullmatch(_LOG + r"([\w-]{1,200}\.log) ((?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/=]{4})", line):
            with contextlib.suppress(ValueError):
                self.log(match[1], base64.b64decode(match[2]).decode(errors="surrogateescape"))
        else:
            return False
        return True


class Lines(Watcher):
    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line

    def line(self, text: str) -> None:
        self._on_line(text)


class Terminal(Watcher):
    """Writes to standard error, with a line that changes in place if that is a terminal. Keeps logs in a folder."""

    def __init__(self, logs: Path | None = None, quiet: bool = False) -> None:
        self._logs, self._quiet = logs, quiet
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._lock = threading.Lock()

    def __enter__(self) -> Terminal:
        return self

    def __exit__(self, *error: object) -> None:
        self._write("")

    def line(self, text: str) -> None:
        self._write(printable(text) + "\n")

    def status(self, text: str) -> None:
        if self._live:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            self._write(f"  ....  {' '.join(printable(text).split())}"[: width - 1])

    def log(self, name: str, text: str) -> None:
        if self._logs:
            with self._lock, (self._logs / name).open("ab") as file:
                file.write(text.encode(errors="surrogateescape"))

    def _write(self, text: str) -> None:
        if not self._quiet:
            with self._lock:
                sys.stderr.write("\r\x1b[K" * self._live + curves.fitted(text, sys.stderr.encoding))
                sys.stderr.flush()


class Sender(Terminal):
    """For an imgtool at the other end of a container or a launcher, which needs no shared folder this way."""

    def __init__(self) -> None:
        super().__init__()
        self._live = False

    def status(self, text: str) -> None:
        self.line(_STATUS + " ".join(text.split())[:200])

    def log(self, name: str, text: str) -> None:
        data = text.encode(errors="surrogateescape")
        for start in range(0, len(data), _CHUNK):
            self.line(f"{_LOG}{name} {base64.b64encode(data[start : start + _CHUNK]).decode()}")
