"""Runs the uv that imgtool depends on. A lock's graph is resolved and walked by uv, never by hand."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

# These would change what a command means, where indexes and certificates only change where it looks.
_IGNORED = (
    "UV_FROZEN",
    "UV_LOCKED",
    "UV_PYTHON",
    "UV_PROJECT",
    "UV_WORKING_DIR",
    "UV_ONLY_",
    "UV_NO_BUILD",
    "UV_NO_DEV",
    "UV_NO_GROUP",
    "UV_NO_DEFAULT_GROUPS",
    "UV_NO_EDITABLE",
    "UV_NO_INSTALL",
    "UV_NO_EMIT",
)


class UvFailed(Exception):
    pass


def run(folder: Path, *arguments: str, env: Mapping[str, str] | None = None) -> str:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED)}
    done = subprocess.run(
        [find_uv_bin(), "--color=never", "--no-progress", *arguments],
        cwd=folder,
        env={**inherited, "UV_PYTHON_DOWNLOADS": "never", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise UvFailed(done.stderr[max(done.stderr.find("error:"), 0) :].strip().removeprefix("error: "))
    return done.stdout


def lock(folder: Path, env: Mapping[str, str]) -> None:
    run(folder, "lock", "--python", sys.executable, env=env)


def export(folder: Path, *selection: str) -> str:
    """Part of a lock, as requirements. This writes nothing. The pylock form would download what has no hash."""
    return run(folder, "export", "--frozen", "--offline", "--no-cache", "--no-header", *selection)
