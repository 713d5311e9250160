"""Decides what a folder asks for: a config, a project's own lock, or a built-in stack."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgtool.plan.config import Config
from imgtool.project import config_file, freshness, indexes, stacks
from imgtool.project.indexes import Access
from imgtool.project.lockfile import Lockfile


@dataclass(frozen=True)
class Project:
    folder: Path
    name: str
    config: Config
    """With the flags applied, and `stack` set if one is used."""
    lock: Lockfile
    pyproject: Mapping[str, Any]
    """The one that the lock was made from."""
    access: Access
    choice: str
    """For people: what was chosen."""

    @property
    def uv_settings(self) -> Mapping[str, Any]:
        settings: Mapping[str, Any] = self.pyproject.get("tool", {}).get("uv", {})
        return settings


def load(folder: Path, config: Config, origin: str | None, ca_bundle: Path | None) -> Project:
    lock: Lockfile | None = None
    if config.stack is None and (origin or (folder / "uv.lock").is_file()):
        lock = _own_lock(folder)
        if not origin and not any(map(lock.holds, ("torch", "triton"))):
            lock = None
    elif config.stack is None and _wants_a_gpu(config_file.read_toml(folder / "pyproject.toml")):
        # Building the default stack in its place would look like success.
        _own_lock(folder)

    if lock:
        freshness.require_fresh(lock)
        pyproject = config_file.read_toml(folder / "pyproject.toml")
        access = indexes.access(ca_bundle, folder)
        name = str(canonicalize_name(pyproject.get("project", {}).get("name") or "project"))
        choice = f"{origin} and {lock.path}" if origin else f"{lock.path}, with no config"
    else:
        name = stacks.DEFAULT if config.stack is None else config.stack
        config, stack, access = config.model_copy(update={"stack": name}), stacks.find(name), indexes.access(ca_bundle)
        lock, pyproject = stacks.PinnedLockfile(stack, access), config_file.read_toml(stack / "pyproject.toml")
        choice = f"the built-in stack {name}" + (f", with {origin}" if origin else "")
    return Project(folder, config.name or name, config, lock, pyproject, access, choice)


def _own_lock(folder: Path) -> Lockfile:
    if not (folder / "pyproject.toml").is_file():
        raise BadInput(
            f"{folder.resolve()} has no pyproject.toml.", "Name a built-in stack, or make a uv project there."
        )
    if not (folder / "uv.lock").is_file():
        raise BadInput(
            f"{folder.resolve()} has no uv.lock.",
            "Run `uv lock` there. For a workspace member, give -C the workspace; for a built-in stack, give --stack.",
        )
    return Lockfile(folder)


def _wants_a_gpu(pyproject: Mapping[str, Any]) -> bool:
    project = pyproject.get("project", {})
    lists = [project.get("dependencies", ()), *project.get("optional-dependencies", {}).values()]
    return any(re.match(r"(torch|triton)(?![\w.-])", each.lower()) for requirements in lists for each in requirements)
