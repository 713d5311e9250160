"""The start and the end of a verification, for both `imgtool` and `imgprobe`: its folder, baseline and report."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from imgprobe import files, findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.report import baseline, formats, output
from imgprobe.report.progress import Terminal

_FILES = {
    "report.json": lambda found: findings.to_json(found) + "\n",
    "junit.xml": formats.junit,
    "report.md": formats.markdown,
}
SNAPSHOT_NAME = re.compile(r"memory[\w.=-]*\.pickle", re.ASCII)
# It maps the files that a run wrote to their digests. A log grows, and so has none.
_RECORD = "logs/.imgprobe"


class Reporting:
    """Made before anything runs, so that a bad path is refused at once."""

    def __init__(self, folder: Path | None, baseline_path: Path | None, quiet: bool = False) -> None:
        self._before = baseline.read(baseline_path) if baseline_path else None
        self._folder = folder
        if folder:
            _prepare(folder)
        self.watcher = _RecordedLogs(folder, quiet) if folder else Terminal(None, quiet)

    def conclude(self, found: Sequence[Finding], as_json: bool) -> int:
        found = findings.masked(found)
        if self._before is not None:
            found = [*found, *baseline.compare(self._before, found)]
        status = output.conclude(found, as_json)
        if self._folder:
            for name, write in _FILES.items():
                _write(self._folder, name, write(found).encode())
        return status


class _RecordedLogs(Terminal):
    def __init__(self, folder: Path, quiet: bool) -> None:
        super().__init__(folder / "logs", quiet)
        self._folder = folder
        self._names: set[str] = set()

    def log(self, name: str, text: str) -> None:
        with self._lock:
            if name not in self._names:
                self._names.add(name)
                _record(self._folder, f"logs/{name}", None)
        super().log(name, text)

    def snapshot(self, name: str, content: bytes) -> None:
        if os.path.lexists(self._folder / name) and name not in own_files(self._folder):
            self.line(f"No snapshot was written over {self._folder / name}, which is not as imgtool wrote it.")
        else:
            _write(self._folder, name, content)


def own_files(folder: Path) -> set[str]:
    """Return the paths, from the folder, of the files that a run wrote there and that nobody has changed."""
    if not (folder / _RECORD).is_file():
        return set()
    record = _read_record(folder)
    candidates = [*_FILES, *(f"logs/{path.name}" for path in (folder / "logs").glob("*.log"))]
    candidates += (path.name for path in folder.glob("memory*.pickle"))
    present = [name for name in candidates if (folder / name).is_file()]
    recorded = (name for name in present if name in record)
    return {_RECORD, *(name for name in recorded if record[name] in (None, _digest_of(folder, name)))}


def _digest_of(folder: Path, name: str) -> str | None:
    return hashlib.sha256((folder / name).read_bytes()).hexdigest() if not name.startswith("logs/") else None


def _read_record(folder: Path) -> dict[str, str | None]:
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _record(folder: Path, name: str, digest: str | None) -> None:
    files.write(folder / _RECORD, json.dumps({**_read_record(folder), name: digest}))


def _write(folder: Path, name: str, content: bytes) -> None:
    # The record comes first, so that the file is known as imgprobe's from the moment that it exists.
    _record(folder, name, hashlib.sha256(content).hexdigest())
    files.write(folder / name, content)


def _prepare(folder: Path) -> None:
    """An earlier report goes first, or it could be taken for that of a run which never finished."""
    try:
        own = own_files(folder)
        if not own and any((folder / "logs").glob("*.log")):
            raise BadInput(f"{folder / 'logs'} contains other logs.", "Give --report a folder of its own.")
        if foreign := [name for name in _FILES if name not in own and os.path.lexists(folder / name)]:
            raise BadInput(
                f"A report would replace files in {folder} that are not as imgtool wrote them: {', '.join(foreign)}.",
                "Give --report a folder of its own, or move those files.",
            )
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        for name in own - {_RECORD}:
            (folder / name).unlink()
        (folder / _RECORD).write_text("{}")
    except OSError as error:
        raise BadInput(
            f"A report cannot be written to {folder}: {error.strerror}.", "Give --report a writable folder."
        ) from error
