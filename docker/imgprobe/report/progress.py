"""Shows progress while probes run: each finding, what is going on now, and the logs."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from imgprobe.findings import Finding
from imgprobe.report import curves
from imgprobe.report.summary import printable


class Watcher:
    """Receives progress. This base class discards it. Its methods are called from several threads."""

    def finding(self, finding: Finding) -> None:
        if finding.id.endswith("imports.package") and finding.status in ("pass", "skip"):
            # A large venv has over a hundred of these.
            return
        curve = curves.curve(finding.details.losses)
        self.line(f"  {finding.status:4}  {finding.id:28} {finding.arch or '':4}  {finding.subject}  {curve}".rstrip())

    def line(self, text: str) -> None:
        pass

    def status(self, text: str) -> None:
        pass

    def log(self, name: str, text: str) -> None:
        """Appends text to the log of this name."""

    def snapshot(self, name: str, content: bytes) -> None:
        """Keeps a rank's snapshot for PyTorch's memory viewer, as a file of this name."""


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
                if self._live:
                    sys.stderr.write("\r\x1b[K")
                sys.stderr.write(curves.fitted(text, sys.stderr.encoding))
                sys.stderr.flush()
