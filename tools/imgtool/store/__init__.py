"""imgtool's cache folder. All of it can be deleted, and a record that is missing or damaged counts as none."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from imgprobe import files
from imgprobe.errors import ToolError
from imgprobe.report import destination
from imgtool.console import note

_KEPT = 20


def cache_folder(*parts: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "imgtool")
    folder = Path(os.environ.get("IMGTOOL_CACHE_DIR") or default, *parts).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()) if path.is_file() else ""


def recall(subject: object, inputs: object) -> str | None:
    """Return the text that `keep` was last given for this subject, if that was for the same inputs."""
    with contextlib.suppress(OSError):
        known, _, text = read(_answer_about(subject)).partition("\n")
        if known == digest([inputs, text]):
            return text
    return None


def keep(subject: object, inputs: object, text: str) -> None:
    # The text only saves time, so a cache that cannot be written is no reason to stop.
    with contextlib.suppress(OSError, ToolError):
        files.write(_answer_about(subject), os.fsencode(f"{digest([inputs, text])}\n{text}"))


def _answer_about(subject: object) -> Path:
    return cache_folder("answers") / digest(subject)[:24]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Return nothing if there is no such file."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def turn(subject: str) -> Iterator[None]:
    """Keep every other imgtool out of a block with the same subject."""
    with (cache_folder("turns") / digest(subject)[:16]).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def new_log() -> Path:
    folder = cache_folder("logs")
    for old in _expired(folder, ".log"):
        old.unlink(missing_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=_now(), suffix=".log", delete=False) as file:
        return Path(file.name)


def new_report_folder(baseline: Path | None) -> Path | None:
    """Return None if the home folder is read-only, which is no reason not to verify."""
    try:
        for old in _expired(cache_folder("reports"), ""):
            if not (baseline and baseline.resolve().is_relative_to(old.resolve())):
                _remove_report(old)
        return Path(tempfile.mkdtemp(prefix=_now(), dir=cache_folder("reports")))
    except OSError as error:
        note(f"No logs are kept, since --report was not given and the cache cannot be written to: {error}")
        return None


def _now() -> str:
    return time.strftime("%Y%m%d-%H%M%S-")


def _expired(folder: Path, suffix: str) -> list[Path]:
    return sorted(x for x in folder.iterdir() if re.fullmatch(r"\d{8}-\d{6}-\w{8}" + suffix, x.name))[: 1 - _KEPT]


def _remove_report(folder: Path) -> None:
    """The folder stays if the user has put a file in it."""
    with contextlib.suppress(OSError):
        for name in destination.own_files(folder):
            (folder / name).unlink()
        if (folder / "logs").exists():
            (folder / "logs").rmdir()
        folder.rmdir()
