"""Reads what a project uses directly and what it overrides, which an installed venv does not record."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from imgprobe.declarations import Compiler, Declarations
from imgprobe.system import venvs
from imgtool.config import pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import Config
from imgtool.locks import name_in
from imgtool.plan.inputs import Resolved
from imgtool.project import Project


def of_config(config: Config) -> Declarations:
    compilers = tuple(
        Compiler(name, canonicalize_name(each.package), each.code, each.remedy or "")
        for name, each in config.compilers.items()
    )
    return Declarations(also=tuple(config.imports.also), skip=tuple(config.imports.skip), compilers=compilers)


def of_project(project: Project, resolved: Resolved) -> Declarations:
    """Return the declarations that an image built from the project stores."""
    direct = tuple(sorted({name for each in resolved.resolutions.values() for name in each.direct or ()}))
    is_known = direct or not resolved.records
    return _with_overrides(direct if is_known else None, project.pyproject).extended(of_config(project.config))


def of_venvs(folder: Path, config: Config, venv_folders: Sequence[str]) -> Declarations:
    """Return the declarations for venvs of this machine. They need no lock, and may belong to another project."""
    project, direct, is_used = pyproject.read(folder), None, False
    if not project.is_imgtool:
        installed = {Path(root).resolve(): _installed(Path(root)) for root in venvs.find(venv_folders)}
        direct, needed = _direct_in(project, installed), set(map(name_in, project.dependencies))
        # The code in the folder may be meant for these venvs, though it is not installed in them.
        is_used = bool(direct or config.model_fields_set) or any(
            root.parent == folder.resolve() or (needed and needed <= names) for root, names in installed.items()
        )
    sources = (str(folder.resolve()),) if is_used else ()
    return replace(_with_overrides(direct, project).extended(of_config(config)), sources=sources)


def _direct_in(project: Pyproject, installed: Mapping[Path, set[str]]) -> tuple[str, ...] | None:
    members = [project, *map(pyproject.read, project.members)]
    if any(each.project and each.is_dynamic("dependencies") for each in members):
        return None
    own = {each.name for each in members if each.project}
    if any(not root.is_relative_to(project.folder.resolve()) and not own & names for root, names in installed.items()):
        return None
    declared = own | {name_in(line) for each in members for line in each.requirements}
    return tuple(sorted(declared & set[str]().union(*installed.values()))) or None


def _installed(root: Path) -> set[str]:
    folders = [str(path) for path in root.glob("lib/python*/site-packages")]
    return pyproject.names(each.name or "" for each in importlib.metadata.distributions(path=folders))


def _with_overrides(direct: tuple[str, ...] | None, project: Pyproject) -> Declarations:
    overridden = set(map(name_in, project.uv_requirements("override-dependencies", "exclude-dependencies")))
    restated = pyproject.names(each["name"] for each in project.uv_settings.get("dependency-metadata", ()))
    return Declarations(direct, tuple(sorted(overridden)), restated=tuple(sorted(restated)))
