"""Reads what a project uses directly and what it overrides, which an installed venv does not record."""

import importlib.metadata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgprobe.declarations import Compiler, Declarations
from imgprobe.system import venvs
from imgtool import uv
from imgtool.config import config_file
from imgtool.config.schema import Config, VenvConfig
from imgtool.locks import local_packages
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import Resolved
from imgtool.project import Project, dependency_files
from imgtool.project.resolve import resolutions, venv_configs


def of_config(config: Config) -> Declarations:
    compilers = tuple(
        Compiler(name, canonicalize_name(each.package), each.code, each.remedy or "")
        for name, each in config.compilers.items()
    )
    return Declarations(also=tuple(config.imports.also), skip=tuple(config.imports.skip), compilers=compilers)


def of_project(project: Project, resolved: Resolved) -> Declarations:
    """Return the declarations that an image built from the project stores."""
    if stated := [each.direct for each in resolutions(project, resolved.target).values()]:
        known = tuple(sorted({name for names in stated for name in names or ()}))
        return _with_overrides(known or None, project.lock.folder).extended(of_config(project.config))
    configs = venv_configs(project)
    direct: set[str] = set()
    for config, venv in zip(configs.values(), resolved.venvs, strict=True):
        direct |= _direct_in(venv, config, project)
    return _with_overrides(tuple(sorted(direct)), project.lock.folder).extended(of_config(project.config))


def of_venvs(folder: Path, config: Config, venv_folders: Sequence[str]) -> Declarations:
    """Return the declarations for venvs of this machine. They need no lock, and may belong to another project."""
    direct = _direct_in_venvs(folder, [Path(root) for root in venvs.find(venv_folders)])
    sources = (str(folder.resolve()),) if direct or _uses(folder, config, venv_folders) else ()
    return replace(_with_overrides(direct, folder).extended(of_config(config)), sources=sources)


def _uses(folder: Path, config: Config, venv_folders: Sequence[str]) -> bool:
    """Return whether the code in the folder is meant for these venvs, though it is not installed in them."""
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    if dependency_files.is_imgtool(pyproject):
        return False
    roots = [Path(root).resolve() for root in venvs.find(venv_folders)]
    if config.model_fields_set or any(root.parent == folder.resolve() for root in roots):
        return True
    needed = {_name(each) for each in _requirements(pyproject.get("project", {}).get("dependencies", ()))}
    return bool(needed) and any(needed <= _installed(root) for root in roots)


def venvs_that_need_base_torch(project: Project, resolved: Resolved) -> tuple[str, ...]:
    """Return the paths of the venvs that must get torch from the base image, because the project removes it."""
    if around := _venvs_around_base_torch(project, resolved):
        return around
    settings = uv.settings(project.lock.folder)
    overrides = [each for each in _requirements(settings.get("override-dependencies", ())) if _name(each) == "torch"]
    still_applies = any(not each.marker or resolved.target.matches(str(each.marker)) for each in overrides)
    excluded = "torch" in map(_name, _requirements(settings.get("exclude-dependencies", ())))
    left_out = [name for config in project.config.venvs.values() for name in config.exclude_packages]
    excluded = excluded or "torch" in left_out
    if not excluded and (still_applies or not overrides):
        return ()
    if any("torch" in venv.versions for venv in resolved.venvs):
        return ()
    if shared := [venv.path for venv in resolved.venvs if venv.system_site_packages]:
        return tuple(shared)
    if any(config.system_site_packages is False for config in project.config.venvs.values()):
        return ()
    return (resolved.venvs[0].path,)


def _venvs_around_base_torch(project: Project, resolved: Resolved) -> tuple[str, ...]:
    """Return the paths of the venvs that were resolved without torch, because the base image was taken to have it."""
    found = zip(resolved.venvs, resolutions(project, resolved.target).values(), strict=False)
    return tuple(venv.path for venv, each in found if "torch" in each.from_base)


def _direct_in(venv: PlannedVenv, config: VenvConfig, project: Project) -> set[str]:
    manifest = project.lock.data.get("manifest", {})
    root = canonicalize_name(project.pyproject.get("project", {}).get("name", ""))
    members = {root, *manifest.get("members", ())}
    direct = set(members)
    for member in members:
        direct |= venv.requires.get(member, frozenset())

    # `uv export` does not say which packages a dependency group asked for, so the lock is read for those.
    chosen = config.groups
    if chosen is None:
        chosen = project.uv_settings.get("default-groups", ["dev"])
    owners = {root, canonicalize_name(config.package or root)}
    tables = [entry.get("dev-dependencies", {}) for entry in project.lock.entries if entry["name"] in owners]
    for table in [*tables, manifest.get("dependency-groups", {})]:
        for group, dependencies in table.items():
            if isinstance(chosen, str) or group in map(canonicalize_name, chosen):
                direct.update(each["name"] for each in dependencies)
    return direct & venv.versions.keys()


def _direct_in_venvs(folder: Path, roots: Sequence[Path]) -> tuple[str, ...] | None:
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    if dependency_files.is_imgtool(pyproject):
        return None
    members = [pyproject, *(config_file.read_toml(x / "pyproject.toml") for x in local_packages.members(folder))]
    projects = [member["project"] for member in members if "project" in member]
    if any("dependencies" in project.get("dynamic", ()) for project in projects):
        return None
    own = {canonicalize_name(project.get("name", "")) for project in projects}
    declared = {_name(each) for member in members for each in _requirements(dependency_files.requirements(member))}

    direct: set[str] = set()
    for root in roots:
        installed = _installed(root)
        if not root.resolve().is_relative_to(folder.resolve()) and not own & installed:
            return None
        direct |= (own | declared) & installed
    return tuple(sorted(direct)) or None


def _installed(root: Path) -> set[str]:
    folders = [str(path) for path in root.glob("lib/python*/site-packages")]
    return {canonicalize_name(each.name or "") for each in importlib.metadata.distributions(path=folders)}


def _with_overrides(direct: tuple[str, ...] | None, folder: Path) -> Declarations:
    settings = uv.settings(folder)
    restated = sorted({canonicalize_name(each.get("name", "")) for each in settings.get("dependency-metadata", ())})
    return Declarations(direct, _overridden(settings), restated=tuple(restated))


def _overridden(settings: Mapping[str, Any]) -> tuple[str, ...]:
    entries: list[str] = []
    for entry in [*settings.get("override-dependencies", ()), *settings.get("exclude-dependencies", ())]:
        # An entry that applies to one package's dependencies only is a table.
        entries += entry.get("dependencies", ()) if isinstance(entry, dict) else [entry]
    return tuple(sorted({_name(each) for each in _requirements(entries)}))


def _requirements(entries: Iterable[object]) -> Iterator[Requirement]:
    for entry in entries:
        try:
            yield Requirement(str(entry))
        except InvalidRequirement:
            continue


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)
