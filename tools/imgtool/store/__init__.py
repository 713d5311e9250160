"""imgtool's cache folder, and the reports that are kept there when --report is not given."""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

from imgprobe.report import destination
from imgtool.console import note

_KEPT = 20
_OWN_NAME = re.compile(r"\d{8}-\d{6}-\w{8}")


def cache_folder(*parts: str) -> Path:
    """All of it can be deleted: locks of built-in stacks, build logs, and which image each project built last."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "imgtool")
    folder = Path(os.environ.get("IMGTOOL_CACHE_DIR") or default, *parts).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def new_report_folder(baseline: Path | None) -> Path | None:
    """Return None if the home folder is read-only, which is no reason not to verify."""
    try:
        parent = cache_folder("reports")
        own = sorted(path for path in parent.iterdir() if _OWN_NAME.fullmatch(path.name))
        for old in own[: 1 - _KEPT]:
            if not (baseline and baseline.resolve().is_relative_to(old.resolve())):
                _remove(old)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    except OSError as error:
        note(f"No logs are kept, since --report was not given and the cache cannot be written to: {error}")
        return None


def _remove(folder: Path) -> None:
    """The folder stays if the user has put a file in it."""
    with contextlib.suppress(OSError):
        for name in destination.own_files(folder):
            (folder / name).unlink()
        if (folder / "logs").exists():
            (folder / "logs").rmdir()
        folder.rmdir()
