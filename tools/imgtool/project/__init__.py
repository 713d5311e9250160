"""Finds the project that a folder holds, and reads it: its config, and its own lock or a built-in stack."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from imgprobe.findings import Finding, Status
from imgprobe.report import identity
from imgprobe.report.grouping import abridged
from imgtool.access import indexes
from imgtool.access.indexes import Access
from imgtool.config import config_file, limits, pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import Config
from imgtool.locks import Lock, freshness, stacks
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
    lock: Lock
    access: Access
    choice: str
    """This tells the user which config and lock were chosen."""
    origin: str | None
    """The config came from this file."""
    base: BasePackages
    lock_doubt: str | None = None
    """If uv could not say whether the lock is up to date, this tells the user why."""

    @property
    def pyproject(self) -> Pyproject:
        """For a stack, this is the stack's."""
        return self.lock.pyproject

    @property
    def finding(self) -> Finding:
        """This finding tells a report's reader what was checked."""
        origin, folder = self.origin and str(Path(self.origin).resolve()), str(self.folder.resolve())
        if stack := self.config.stack:
            description = f"the built-in stack {stack}, and not a project of your own"
            return identity.checked("stack", stack, description, origin, stack=stack, folder=folder)
        lock, config = str(self.lock.files[0].resolve()), origin or str(Path(folder, config_file.NAME))
        description = f"the project {self.name}, as {self.lock.description}"
        found = identity.checked("project", self.name, description, config, lock=lock, folder=folder)
        return replace(found, message=f"{found.message} {self.lock_doubt}") if self.lock_doubt else found

    def left_to_do(self, status: Status) -> list[Finding]:
        """Return a finding for each line of a Dockerfile that `init` could not place, and that is still listed."""
        text = config_file.read_text(Path(self.origin)) if self.origin else ""
        remedy = f"Do that, or decide against it, and then delete its TODO line from {self.origin}."
        return [
            Finding("check.todo", status, None, "read", place, f"The config does not yet have {rest}", remedy)
            for place, rest in re.findall(r"(?m)^# TODO: (.+? line \d+), (`.*)", text)
        ]


def load_project(folder: Path, config: Config, origin: str | None, ca_bundle: Path | None) -> Project:
    _require_few_steps(config, origin)
    base, doubt = BasePackages(config), None
    lock: Lock
    if config.stack is not None or not (origin or dependency_files.has_project(pyproject.read(folder))):
        name = stacks.DEFAULT if config.stack is None else config.stack
        config, access = config.model_copy(update={"stack": name}), indexes.access(ca_bundle)
        lock = stacks.PinnedLockfile(stacks.find(name), access)
        choice = f"the built-in stack {name}" + (f", with {origin}" if origin else "")
        return Project(folder, config.name or name, config, lock, access, choice, origin, base)

    root = pyproject.read(folder)
    if (folder / "uv.lock").is_file() and not dependency_files.are_named(config):
        access = indexes.access(ca_bundle, root)
        lock = Lockfile(root, access.redact)
        dependency_files.require_in_use(lock, has_config=origin is not None)
        doubt = freshness.require_fresh(lock, stacks.trust(access))
        name = root.name or "project"
        choice = f"{origin} and {lock.path}" if origin else f"{lock.path}, with no config"
    else:
        sources = dependency_files.default_sources(root, config)
        lines = dependency_files.lines(folder, config, sources)
        access = indexes.access(ca_bundle, root, lines.addresses)
        lock = UnlockedProject(root, sources, config.venvs, lines.files, access, base.for_venv)
        name = "-".join(re.findall(r"[a-z0-9]+", root.name or folder.resolve().name.lower())) or "project"
        choice = (f"{origin} and " if origin else "") + abridged([os.path.relpath(x) for x in lock.named_files], 3)
        if not lock.is_locked:
            choice += ", with no lock (uv chooses each version that is not pinned; `imgtool lock` keeps them)"
    return Project(folder, config.name or name, config, lock, access, choice, origin, base, doubt)


def _require_few_steps(config: Config, origin: str | None) -> None:
    """The image has the layers of the first sum, and the stages that compile have those of the second."""
    steps = config.steps
    of_image = len(config.setup) + len(steps.final) + sum(len(step.keep) for step in steps.build)
    limits.require(limits.STEPS, len(steps.system) + max(of_image, len(steps.build)), origin or "The config")
