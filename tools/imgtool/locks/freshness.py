"""Whether a uv.lock was made from the project as it now stands. uv is asked, offline unless it needs the network.

uv wants a Python that the project allows, and the requirements of every local package. It is given stand-ins for those
that this machine lacks.
"""

import contextlib
import copy
import platform
import re
import shlex
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import tomlkit
from packaging.specifiers import SpecifierSet

from imgprobe import files
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.masking import mask
from imgprobe.report.grouping import abridged
from imgtool import store, uv
from imgtool.config import config_file, pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.locks import local_packages
from imgtool.locks.uv_lock import Lockfile
from imgtool.uv import working_copy

# When uv rejects a lock it resolves again, which often fails offline. Its log then has the only sign of the verdict.
# Fork markers are left out, since uv doubts some that it then writes again unchanged.
_REJECTION = re.compile(r"(?:Resolving despite|Ignoring) existing lockfile(?::| due to) (?!fork markers|`--)(.{1,300})")
_CHANGED_IN_PYPROJECT = re.compile(r"Static `requires-dist` for `([\w.-]+)[^`]*` is out-of-date")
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
# With no network and no cache, a stale lock is not resolved again at length, and no build backend can be installed.
_QUICKLY = ["--offline", "--no-build", "--no-cache"]
_FROM_CACHE = ["--offline"]
_ONLINE: list[str] = []
_verdicts: dict[object, str | None] = {}


class _Rejected(Exception):
    pass


class _Undecided(Exception):
    pass


class _Unconfirmed(_Undecided):
    """uv saw a change in a pyproject.toml, and could not run the backend that might have explained it."""


def require_fresh(lock: Lockfile, trust: Mapping[str, str] | None = None) -> str | None:
    """Raise BadInput if the lock is stale. If uv had to pass over a package, return a sentence that says so."""
    present = {name: pyproject.read(x) for name, x in lock.local_folders.items() if local_packages.is_package(x)}
    # Each cell of a matrix asks about the same files.
    digest = local_packages.digest([lock.pyproject, *present.values()])
    key = (lock.folder, lock.sha256, digest, str(lock.pyproject.uv_settings))
    if key not in _verdicts:
        try:
            _verdicts[key] = _judge(lock, present, trust or {})
        except (_Rejected, _Unconfirmed) as cause:
            raise BadInput(f"{lock.path} is out of date: {cause}.", f"Run `uv lock` in {lock.folder}.") from None
        except _Undecided as cause:
            raise MachineLacks(
                f"uv cannot say whether {lock.path} is up to date: {cause}",
                f"Make `uv lock --check` pass in {lock.folder}.",
            ) from None
    return _verdicts[key]


def _judge(lock: Lockfile, present: Mapping[str, Pyproject], trust: Mapping[str, str]) -> str | None:
    absent = lock.local_folders.keys() - present.keys()
    stated = pyproject.names(each["name"] for each in lock.pyproject.uv_settings.get("dependency-metadata", ()))
    dynamic = {name for name in present.keys() - stated if local_packages.is_dynamic(present[name])}
    doubts = [f"{abridged(sorted(absent), 5)}, which is not checked out"] if absent else []

    # A backend takes seconds and may need the network, so it is not asked again until its files change.
    inputs = local_packages.digest([lock.pyproject, *(present[name] for name in sorted(dynamic))])
    confirmed = store.cache_folder("fresh") / store.digest([lock.sha256, inputs])
    _ask_uv(lock, absent | dynamic, trust, [_QUICKLY, _FROM_CACHE, _ONLINE])
    if dynamic and not confirmed.exists():
        try:
            _ask_uv(lock, absent, trust, [_FROM_CACHE, _ONLINE])
            files.write(confirmed, "")
        except _Undecided as cause:
            doubts.append(f"{abridged(sorted(dynamic), 5)}, which it could not build here ({cause})")
    if not doubts:
        return None
    return f"uv could not say whether {lock.path} has the present requirements of {', or of '.join(doubts)}."


def _ask_uv(lock: Lockfile, passed_over: Collection[str], env: Mapping[str, str], ways: list[list[str]]) -> None:
    """Try each way, which is a list of flags, until uv decides."""
    try:
        try:
            _check(lock, passed_over, env, ways[0])
        except _Rejected:
            # A mirror on this machine, or a flag that `uv lock` was once given, is no change to the project.
            _check(lock, passed_over, {**env, **_without_machine_settings(lock)}, ways[0])
    except _Undecided:
        if len(ways) == 1:
            raise
        _ask_uv(lock, passed_over, env, ways[1:])


def _check(lock: Lockfile, passed_over: Collection[str], env: Mapping[str, str | None], flags: list[str]) -> None:
    folders = [folder for name, folder in lock.local_folders.items() if name not in passed_over]
    built = [folder for folder in folders if flags != _QUICKLY or _has_own_backend(pyproject.read(folder))]
    with _python_for(lock) as python, working_copy.of(lock.folder, built) as place:
        for path, text in _stand_ins(lock, passed_over):
            place.replace(path, text)
        try:
            uv.run_in_copy(
                place, "lock", "--check", "--verbose", f"--python={python}", *flags, env={**env, "RUST_LOG": None}
            )
        except uv.UvFailed as error:
            raise _verdict(mask(error.log)) from None


def _verdict(log: str) -> Exception:
    if reason := _REJECTION.search(log):
        return _Rejected(f"uv rejects it ({reason[1].rstrip(':')})")
    if _OUT_OF_DATE.search(log):
        return _Rejected("`uv lock --check` rejects it")
    if _BAD_REQUIREMENT.search(log):
        cause = log[log.rfind("error:") :].removeprefix("error:").strip()[:600]
        return BadInput(
            f"A pyproject.toml of the project is not valid: {cause}", "Fix that requirement, and run `uv lock`."
        )
    if (cause := _last_error(log)).startswith("Failed to parse"):
        return BadInput(f"uv cannot read the project: {log[log.rfind(cause) :].strip()[:600]}", "Fix that file.")
    if changed := _CHANGED_IN_PYPROJECT.search(log):
        return _Unconfirmed(f"the requirements of {changed[1]} have changed")
    return _Undecided(cause)


def _has_own_backend(package: Pyproject) -> bool:
    return "backend-path" in package.table("build-system") and bool(package.project.get("dynamic"))


@contextlib.contextmanager
def _python_for(lock: Lockfile) -> Iterator[str]:
    """A lock is the same under every Python that it allows, so imgtool's own will do if it gives such a version."""
    allowed = SpecifierSet(lock.requires_python)
    wanted = allowed & lock.pyproject.project.get("requires-python", "")
    real = platform.python_version()
    candidates = [real, *(f"3.{minor}.{patch}" for minor in range(8, 100) for patch in range(40))]
    version = next(iter(wanted.filter(candidates)), None)
    if version is None:
        raise _Rejected(f"it is for Python {allowed}, which requires-python no longer allows")
    if version == real:
        yield sys.executable
        return
    pairs = ((real, version), (real.rpartition(".")[0], version.rpartition(".")[0]))
    edits = ";".join(f's/"{old}"/"{new}"/g' for old, new in pairs)
    # A temporary folder may be mounted without the right to run programs.
    with tempfile.TemporaryDirectory(dir=store.cache_folder("fresh")) as folder:
        script = Path(folder, "python")
        script.write_text(f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@" | command -p sed {shlex.quote(edits)}\n')
        script.chmod(0o755)
        yield str(script)


def _stand_ins(lock: Lockfile, names: Collection[str]) -> Iterator[tuple[Path, str]]:
    """Yield files in which these packages require nothing, both by their own word and by the lock's."""
    if not names:
        return
    folders, blocks = lock.local_folders, re.split(r"(?m)^(?=\[\[package\]\])", config_file.read_text(lock.path))
    for number, entry in enumerate(lock.entries, 1):
        if entry["name"] in names and entry["source"].keys() & {"editable", "directory", "virtual"}:
            package = pyproject.read(folders[entry["name"]])
            document = copy.deepcopy(dict(package.tables))
            project = document.setdefault("project", {"name": entry["name"]})
            project.pop("optional-dependencies", None)
            project.update(dependencies=[], dynamic=[] if "version" in entry else ["version"])
            if "version" in entry:
                project.setdefault("version", entry["version"])
            settings = document.setdefault("tool", {}).setdefault("uv", {})
            settings.setdefault("package", "virtual" not in entry["source"])
            document["build-system"] = {"requires": [], "build-backend": "none"}

            groups = entry.get("metadata", {}).get("requires-dev") if package.path.exists() else None
            metadata = {"requires-dev": groups} if groups else {}
            blocks[number] = tomlkit.dumps({"package": [{**entry, "metadata": metadata}]})
            yield package.path, tomlkit.dumps(document)
    yield lock.folder / "uv.lock", "".join(blocks)


def _last_error(log: str) -> str:
    errors = re.findall(r"^\s*(?:error:|\u00d7) (.*)", log, re.MULTILINE)
    return errors[-1][:300] if errors else "it gave no reason"


def _without_machine_settings(lock: Lockfile) -> dict[str, str | None]:
    """Return changes to the environment that leave uv only the project's settings, and the lock's own options."""
    env: dict[str, str | None] = dict.fromkeys([*_MACHINE_VARIABLES, *(name for _, name in _OPTIONS.values())])
    env.update(XDG_CONFIG_HOME="/nonexistent", UV_NO_SYSTEM_CONFIG="1")
    for option, (key, variable) in _OPTIONS.items():
        if key not in lock.pyproject.uv_settings and option in lock.data.get("options", {}):
            env[variable] = str(lock.data["options"][option])
    return env
