"""Whether a lock was made from the project as it now stands. uv is asked, offline and with no build.

uv needs a Python that the project allows, and every local package. Without those, `lock_comparison` is all there is.
"""

import functools
import os
import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from imgprobe.errors import BadInput
from imgprobe.masking import mask
from imgtool.config import config_file
from imgtool.locks import lock_comparison, uv
from imgtool.locks.lockfile import Lockfile

# When uv rejects a lock it resolves again, which often fails offline. Its log then has the only sign of the verdict.
# Fork markers are left out, since uv doubts some that it then writes again unchanged.
_REJECTION = re.compile(r"(?:Resolving despite|Ignoring) existing lockfile(?::| due to) (?!fork markers|`--)(.{1,300})")
_OUT_OF_DATE = re.compile(r"needs to be updated|No `project` table")
# uv underlines the part of a requirement that it cannot parse.
_BAD_REQUIREMENT = re.compile(r"^error:.*^\s*\^+\s*$", re.MULTILINE | re.DOTALL)
_MACHINE_VARIABLES = (
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_CONFIG_FILE",
    "UV_NO_CONFIG",
    "UV_NO_SOURCES",
)
# For each option that a lock records: its key in uv's settings, and its environment variable.
_OPTIONS = {
    "resolution-mode": ("resolution", "UV_RESOLUTION"),
    "prerelease-mode": ("prerelease", "UV_PRERELEASE"),
    "fork-strategy": ("fork-strategy", "UV_FORK_STRATEGY"),
    "exclude-newer": ("exclude-newer", "UV_EXCLUDE_NEWER"),
    "exclude-newer-span": ("exclude-newer", "UV_EXCLUDE_NEWER"),
}


@dataclass(frozen=True)
class _Answer:
    """If neither is set, the lock is fresh."""

    rejection: str | None = None
    obstacle: str | None = None


def require_fresh(lock: Lockfile) -> str | None:
    """Raise BadInput if the lock is stale. If uv could not say, return a sentence that tells the user so."""
    folders = [lock.folder, *lock_comparison.local_folders(lock).values()]
    files = [folder / name for folder in folders for name in ("pyproject.toml", "uv.toml")]
    key = (lock.folder, lock.sha256, *(path.read_bytes() for path in files if path.is_file()))
    if key not in _verdicts():
        _verdicts()[key] = _judge(lock)
    return _verdicts()[key]


@functools.cache
def _verdicts() -> dict[tuple[object, ...], str | None]:
    """Each cell of a matrix asks about the same files, so the verdicts are kept, by those files' contents."""
    return {}


def _judge(lock: Lockfile) -> str | None:
    answer = _ask_uv(lock)
    if not answer.rejection and not answer.obstacle:
        return None
    # Where uv rejected the lock, this names the change more exactly.
    difference = next(lock_comparison.differences(lock), None)
    if cause := difference or answer.rejection:
        raise BadInput(f"{lock.path} is out of date: {cause}.", f"Run `uv lock` in {lock.folder}.")
    return (
        f"uv could not say whether {lock.path} is up to date, since {answer.obstacle}. "
        "The requirements that imgtool could compare match the project's. To be sure, run `uv lock --check`."
    )


def _ask_uv(lock: Lockfile) -> _Answer:
    for name, folder in lock_comparison.local_folders(lock).items():
        if not any((folder / file).is_file() for file in ("pyproject.toml", "setup.py", "setup.cfg")):
            return _Answer(obstacle=f"the local package {name} is not checked out")
    answer = _check(lock, {})
    # A mirror on this machine, or a flag that `uv lock` was once given, is no change to the project.
    return _check(lock, _without_machine_settings(lock)) if answer.rejection else answer


def _check(lock: Lockfile, env: Mapping[str, str | None]) -> _Answer:
    pythons = lock.data.get("requires-python", "")
    python = sys.executable if platform.python_version() in SpecifierSet(pythons) else pythons
    flags = ["--check", "--offline", "--no-build", "--verbose", f"--python={python}"]
    # Only a package at a URL needs the cache. Without it, a stale lock is not resolved again at length.
    if not any("url" in entry["source"] for entry in lock.entries):
        flags.append("--no-cache")
    try:
        uv.run(lock.folder, "lock", *flags, env={**env, "RUST_LOG": None})
    except uv.UvFailed as error:
        log, said = (mask(text, os.environ) for text in (error.log, _last_error(error.log)))
        if reason := _REJECTION.search(log):
            return _Answer(rejection=f"uv rejects it ({reason[1].rstrip(':')})")
        if _OUT_OF_DATE.search(log):
            return _Answer(rejection="`uv lock --check` rejects it")
        if _BAD_REQUIREMENT.search(log):
            cause = log[log.rfind("error:") :].removeprefix("error:").strip()[:600]
            raise BadInput(
                f"A pyproject.toml of the project is not valid: {cause}", "Fix that requirement, and run `uv lock`."
            ) from None
        if "interpreter" in said:
            return _Answer(obstacle=f"it found no Python {pythons} on this machine")
        return _Answer(obstacle=f"it failed offline ({said})")
    return _Answer()


def _last_error(log: str) -> str:
    errors = re.findall(r"^\s*(?:error:|\u00d7) (.*)", log, re.MULTILINE)
    return errors[-1][:300] if errors else "it gave no reason"


def _without_machine_settings(lock: Lockfile) -> dict[str, str | None]:
    """Return changes to the environment that leave uv only the project's settings, and the lock's own options."""
    env: dict[str, str | None] = dict.fromkeys([*_MACHINE_VARIABLES, *(name for _, name in _OPTIONS.values())])
    env.update(XDG_CONFIG_HOME="/nonexistent", UV_NO_SYSTEM_CONFIG="1")
    settings = config_file.read_toml(lock.folder / "pyproject.toml").get("tool", {}).get("uv", {})
    own = {*settings, *config_file.read_toml(lock.folder / "uv.toml")}
    for option, (key, variable) in _OPTIONS.items():
        if key not in own and option in lock.data.get("options", {}):
            env[variable] = str(lock.data["options"][option])
    return env
