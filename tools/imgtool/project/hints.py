"""What a project's own files say about building each package that has no wheel."""

from collections.abc import Iterable, Mapping
from typing import Any

from packaging.utils import canonicalize_name

from imgtool.access import indexes
from imgtool.config import config_file
from imgtool.context.source import ProjectFiles
from imgtool.locks import stacks
from imgtool.locks.packages import Package
from imgtool.locks.target import Target
from imgtool.plan.inputs import BuildHints, Inputs, Resolved
from imgtool.project.lookup import Project

_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cxx", ".pyx", ".rs", "CMakeLists.txt", "meson.build")


def inputs(project: Project, resolved: Resolved, source: ProjectFiles) -> Inputs:
    built = {package.name: package for venv in resolved.venvs for package in venv.packages if not package.wheels}
    installers, spare = stacks.tools(resolved.target.platform, project.access)
    hints = {name: _hints(project, resolved, source, package) for name, package in built.items()}
    index = indexes.default(None if project.config.stack else project.folder)
    return Inputs(
        resolved, installers, spare, hints, str(project.lock.folder), index, python_mirror=indexes.python_mirror()
    )


def _names(names: Iterable[str]) -> set[str]:
    return set(map(canonicalize_name, names))


def uv_setting(project: Project, key: str, package: Package) -> Any:
    """Return the package's entry in one of the tables of [tool.uv], or None."""
    table: Mapping[str, Any] = project.uv_settings.get(key, {})
    return next((value for name, value in table.items() if canonicalize_name(name) == package.name), None)


def build_group(project: Project, package: Package, target: Target) -> tuple[Package, ...] | None:
    """Return the wheels of the dependency group build-NAME, if the project has one for the package."""
    if f"build-{package.name}" not in _names(project.pyproject.get("dependency-groups", {})):
        return None
    packages, _ = project.lock.select((f"--only-group=build-{package.name}",), target)
    return tuple(each for each in packages if each.wheels)


def _hints(project: Project, resolved: Resolved, source: ProjectFiles, package: Package) -> BuildHints:
    settings = project.uv_settings
    listed = package.name in _names(settings.get("no-build-isolation-package", ()))
    extra = uv_setting(project, "extra-build-dependencies", package) or ()
    return BuildHints(
        pinned=build_group(project, package, resolved.target),
        sees_dependencies=listed or bool(settings.get("no-build-isolation")),
        requires=tuple(each if isinstance(each, str) else each["requirement"] for each in extra),
        env=uv_setting(project, "extra-build-variables", package) or {},
        settings={
            **settings.get("config-settings", {}),
            **(uv_setting(project, "config-settings-package", package) or {}),
        },
        # Only a local folder can be looked into before the build.
        compiles=not package.folder or listed or bool(extra) or _seems_to_compile(project, source, package.folder),
    )


def _seems_to_compile(project: Project, source: ProjectFiles, folder: str) -> bool:
    requires = config_file.read_toml(project.folder / folder / "pyproject.toml").get("build-system", {}).get("requires")
    return "torch" in str(requires) or any(name.endswith(_COMPILED) for name in source.of_package(folder))
