"""Runs the uv that imgtool depends on. A lock's graph is resolved and walked by uv, never by hand."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from imgtool import process, store
from imgtool.uv import working_copy
from imgtool.uv.working_copy import WorkingCopy

_UNREAD_SETTINGS = re.compile(r"(?s)Failed to parse .* settings discovery.*?(\n\n|$)")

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
    with working_copy.of(folder) as copy:
        return run_in_copy(copy, *arguments, env=env)


def remembered(folder: Path, *arguments: str, inputs: object = None) -> str:
    """Run a command that reads nothing but the environment and `inputs`, unless its answer to those is known."""
    program, subject = os.stat(find_uv_bin()), [folder, arguments]
    settings = {name: value for name, value in os.environ.items() if name.startswith(("UV_", "XDG_", "HOME"))}
    inputs = [inputs, settings, program.st_size, program.st_mtime_ns]
    if (answer := store.recall(subject, inputs)) is None:
        answer = run(folder, *arguments)
        # An address may have a login in it.
        if "://" not in answer:
            store.keep(subject, inputs, answer)
    return answer


def run_in_copy(copy: WorkingCopy, *arguments: str, env: Mapping[str, str | None] | None) -> str:
    """What uv says has the project's own paths."""
    try:
        return copy.with_original_paths(_run(copy.folder, arguments, env))
    except UvFailed as error:
        raise UvFailed(copy.with_original_paths(str(error)), copy.with_original_paths(error.log)) from None


def _run(folder: Path, arguments: Sequence[str], env: Mapping[str, str | None] | None) -> str:
    ignored = dict.fromkeys(name for name in os.environ if name.startswith(_IGNORED))
    env = {**ignored, "UV_PYTHON_DOWNLOADS": "never", **(env or {})}
    done = process.run(find_uv_bin(), "--color=never", "--no-progress", *arguments, cwd=folder, env=env)
    if done.returncode:
        raise UvFailed(done.stderr[max(done.stderr.find("error:"), 0) :].strip().removeprefix("error: "), done.stderr)
    # uv would go on without any of the project's settings, such as its private index.
    if arguments[0] == "pip" and (unread := _UNREAD_SETTINGS.search(done.stderr)):
        raise UvFailed(unread[0].strip(), done.stderr)
    return done.stdout
