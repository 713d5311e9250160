"""Runs the uv that imgtool depends on. Locks are made and read by uv, never by hand."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

# These would change what a command means, where indexes and certificates only change where it looks.
_IGNORED = ("UV_FROZEN", "UV_LOCKED", "UV_PYTHON", "UV_PROJECT", "UV_NO_BUILD", "UV_NO_DEV", "UV_WORKING_DIR")


class UvFailed(Exception):
    pass


def run(folder: Path, *arguments: str, env: Mapping[str, str] | None = None) -> str:
    inherited = {name: value for name, value in os.environ.items() if name not in _IGNORED}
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
    """Part of a lock, as a pylock.toml. This reads the lock alone and writes nothing."""
    return run(folder, "export", "--frozen", "--offline", "--format=pylock.toml", "--no-header", *selection)
