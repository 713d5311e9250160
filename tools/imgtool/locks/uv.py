"""Runs the uv that imgtool depends on. A lock's graph is resolved and walked by uv, never by hand."""

import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from imgprobe import masking
from imgtool.locks import working_copy

_COMMANDS = logging.getLogger("imgtool.commands")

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
    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log
        """This is all that uv wrote to standard error."""


def run(folder: Path, *arguments: str, env: Mapping[str, str | None] | None = None) -> str:
    try:
        return _run(folder, arguments, env)
    except UvFailed as error:
        if not str(error).startswith("Required uv version"):
            raise
    return run_in_copy(folder, *arguments, env=env, builds=False)


def run_in_copy(
    folder: Path,
    *arguments: str,
    env: Mapping[str, str | None] | None,
    builds: bool,
    metadata: Sequence[Mapping[str, object]] = (),
) -> str:
    """Run uv in a working copy of the folder, which does not have the project's `required-version`."""
    with working_copy.of(folder, builds) as copy:
        if metadata:
            working_copy.state_metadata(copy, metadata)
        try:
            return working_copy.original(_run(copy, arguments, env), copy, folder)
        except UvFailed as error:
            message, log = (working_copy.original(text, copy, folder) for text in (str(error), error.log))
            raise UvFailed(message, log) from None


def _run(folder: Path, arguments: Sequence[str], env: Mapping[str, str | None] | None) -> str:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED)}
    wanted = {**inherited, "UV_PYTHON_DOWNLOADS": "never", **(env or {})}
    environment = {name: value for name, value in wanted.items() if value is not None}
    command = [find_uv_bin(), "--color=never", "--no-progress", *arguments]
    # Each word is masked before it is quoted, since quoting could split a secret.
    masked = [masking.mask(word, environment) for word in command]
    _COMMANDS.info("cd %s && %s", shlex.quote(str(folder)), shlex.join(masked))
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise UvFailed(done.stderr[max(done.stderr.find("error:"), 0) :].strip().removeprefix("error: "), done.stderr)
    return done.stdout


def lock(folder: Path, env: Mapping[str, str]) -> None:
    run(folder, "lock", "--python", sys.executable, env=env)


def export(folder: Path, *selection: str) -> str:
    """Return part of a lock as requirements. The pylock format is avoided, since uv downloads files to hash them."""
    return run(folder, "export", "--frozen", "--offline", "--no-cache", "--no-header", *selection)
