"""Finds the project that a folder holds, and reads it: its config, and its own lock or a built-in stack."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.report import identity
from imgprobe.report.grouping import abridged
from imgtool import uv
from imgtool.access import indexes
from imgtool.access.indexes import Access
from imgtool.config import config_file, limits
from imgtool.config.schema import Config
from imgtool.locks import freshness, stacks
from imgtool.locks.unlocked import UnlockedProject
from imgtool.locks.uv_lock import Lockfile
from imgtool.project import dependency_files
from imgtool.project.base_packages import BasePackages


@dataclass(frozen=True)
class Project:
    folder: Path
    name: str
    config: Config
    """The config has the flags applied, and has `stack` set if a stack is used."""
    lock: Lockfile
    pyproject: Mapping[str, Any]
    """The lock was made from this pyproject.toml."""
    access: Access
    choice: str
    """This tells the user which config and lock were chosen."""
    origin: str | None = None
    """The config came from this file."""
    base: BasePackages | None = None
    """A project with no uv.lock is installed around these."""
    lock_doubt: str | None = None
    """If uv could not say whether the lock is up to date, this tells the user why."""

    @property
    def finding(self) -> Finding:
        """This finding tells a report's reader what was checked."""
        origin, folder = self.origin and str(Path(self.origin).resolve()), str(self.folder.resolve())
        if stack := self.config.stack:
            description = f"the built-in stack {stack}, and not a project of your own"
            return identity.checked("stack", stack, description, origin, stack=stack, folder=folder)
        lock, config = str(self.lock.path.resolve()), origin or str(Path(folder, config_file.NAME))
        description = f"the project {self.name}, as locked in {lock}"
        if isinstance(self.lock, UnlockedProject) and not self.lock.is_locked:
            files = abridged([str(path) for path in self.lock.named_files], 3)
            description = f"the project {self.name}, as uv resolves {files} now"
        found = identity.checked("project", self.name, description, config, lock=lock, folder=folder)
        return replace(found, message=f"{found.message} {self.lock_doubt}") if self.lock_doubt else found

    @cached_property
    def uv_settings(self) -> Mapping[str, Any]:
        return uv.settings(self.lock.folder)


def load_project(folder: Path, config: Config, origin: str | None, ca_bundle: Path | None) -> Project:
    _require_few_steps(config, origin)
    if config.stack is None and _is_unlocked(folder, config, origin is not None):
        return _load_unlocked(folder, config, origin, ca_bundle)
    lock = own_lock(folder, origin is not None) if config.stack is None else None
    doubt = None
    if lock:
        pyproject = config_file.read_toml(folder / "pyproject.toml")
        access = indexes.access(ca_bundle, folder)
        doubt = freshness.require_fresh(lock, stacks.trust(access))
        name = str(canonicalize_name(pyproject.get("project", {}).get("name") or "project"))
        choice = f"{origin} and {lock.path}" if origin else f"{lock.path}, with no config"
    else:
        name = stacks.DEFAULT if config.stack is None else config.stack
        config, stack, access = config.model_copy(update={"stack": name}), stacks.find(name), indexes.access(ca_bundle)
        lock, pyproject = stacks.PinnedLockfile(stack, access), config_file.read_toml(stack / "pyproject.toml")
        choice = f"the built-in stack {name}" + (f", with {origin}" if origin else "")
    return Project(folder, config.name or name, config, lock, pyproject, access, choice, origin, lock_doubt=doubt)


def _require_few_steps(config: Config, origin: str | None) -> None:
    """The image has the layers of the first sum, and the stages that compile have those of the second."""
    steps = config.steps
    of_image = len(config.setup) + len(steps.final) + sum(len(step.keep) for step in steps.build)
    limits.require(limits.STEPS, len(steps.system) + max(of_image, len(steps.build)), origin or "The config")


def _is_unlocked(folder: Path, config: Config, has_config: bool) -> bool:
    if dependency_files.are_named(config):
        return True
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    if (folder / "uv.lock").is_file() or (dependency_files.is_imgtool(pyproject) and not has_config):
        return False
    return has_config or "project" in pyproject or dependency_files.find_manifest(folder) is not None


def _load_unlocked(folder: Path, config: Config, origin: str | None, ca_bundle: Path | None) -> Project:
    sources = dependency_files.default_sources(folder, config)
    lines = dependency_files.lines(folder, config, sources)
    access, base = indexes.access(ca_bundle, folder, lines.addresses), BasePackages(config)
    lock = UnlockedProject(folder, sources, config.venvs, lines.files, access, base.for_venv)
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    stated = pyproject.get("project", {}).get("name") or folder.resolve().name
    name = "-".join(re.findall(r"[a-z0-9]+", stated.lower())) or "project"
    choice = abridged([os.path.relpath(path) for path in lock.named_files], 3)
    if origin:
        choice = f"{origin} and {choice}"
    if not lock.is_locked:
        choice += ", with no lock (uv chooses each version that is not pinned; `imgtool lock` keeps them)"
    return Project(folder, config.name or name, config, lock, pyproject, access, choice, origin, base)


def own_lock(folder: Path, has_config: bool) -> Lockfile | None:
    """Return the folder's lock, or None if it has no project and the default stack applies."""
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    if dependency_files.is_imgtool(pyproject) and not has_config:
        return None
    lock, locked = None, None
    if (folder / "pyproject.toml").is_file() and (folder / "uv.lock").is_file():
        lock = Lockfile(folder)
        locked = _named_packages(lock)
        if has_config or dependency_files.names_gpu_package(locked):
            return lock

    # Building the default stack in place of the folder's project would look like success.
    for_stack = "For a built-in stack, give --stack."
    if manifest := dependency_files.find_manifest(folder, locked):
        raise BadInput(
            f"{folder.resolve()} declares its packages in {manifest.file}, and has no uv.lock of them for imgtool "
            "to read.",
            f"{manifest.conversion}. {for_stack}",
        )
    if lock:
        return lock
    if not has_config and ((folder / "pyproject.toml").is_file() or not (folder / "uv.lock").is_file()):
        return None
    if not (folder / "pyproject.toml").is_file():
        raise BadInput(
            f"{folder.resolve()} has no pyproject.toml.",
            "Pass --stack to use a built-in stack, or run `uv init` and `uv lock` there.",
        )
    raise BadInput(
        f"{folder.resolve()} has no uv.lock.",
        f"Run `uv lock` there. For a workspace member, give -C the workspace. {for_stack}",
    )


def _named_packages(lock: Lockfile) -> list[str]:
    """Return the locked packages, and those that the project removes from the lock in order to use the base's."""
    manifest = lock.data.get("manifest", {})
    entries = [*lock.entries, *manifest.get("overrides", ()), *manifest.get("excludes", ())]
    return [entry if isinstance(entry, str) else entry.get("name", "") for entry in entries]
