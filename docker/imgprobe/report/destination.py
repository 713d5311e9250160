"""The start and the end of a verification, for both `imgtool` and `imgprobe`: its folder, baseline and report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from imgprobe import findings
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.report import baseline, formats, output
from imgprobe.report.progress import Terminal

_FILES = {
    "report.json": lambda found: findings.to_json(found) + "\n",
    "junit.xml": formats.junit,
    "report.md": formats.markdown,
}


class Reporting:
    """Made before anything runs, so that a bad path is refused at once."""

    def __init__(self, folder: Path | None, baseline_path: Path | None, quiet: bool = False) -> None:
        self._before = baseline.read(baseline_path) if baseline_path else None
        self._folder = folder
        if folder:
            _prepare(folder)
        self.watcher = Terminal(folder / "logs" if folder else None, quiet)

    def conclude(self, found: Sequence[Finding], as_json: bool) -> int:
        if self._before is not None:
            found = [*found, *baseline.compare(self._before, found)]
        status = output.conclude(found, as_json)
        if self._folder:
            try:
                for name, write in _FILES.items():
                    (self._folder / name).write_text(write(found), encoding="utf-8")
            except OSError as error:
                cause = f"The report cannot be written to {self._folder}: {error.strerror}."
                raise MachineLacks(cause, "Check that its disk has room.") from error
        return status


def _prepare(folder: Path) -> None:
    """An earlier report goes first, or it could be taken for that of a run which never finished."""
    try:
        earlier = (folder / "logs" / ".imgprobe").exists()
        if not earlier and any((folder / "logs").glob("*.log")):
            raise BadInput(f"{folder / 'logs'} contains other logs.", "Give --report a folder of its own.")
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        (folder / "logs" / ".imgprobe").touch()
        for path in (*(folder / name for name in _FILES), *(folder / "logs").glob("*.log")):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(
            f"A report cannot be written to {folder}: {error.strerror}.", "Give --report a writable folder."
        ) from error
