"""What a project's files, its settings for uv and git say about building it and its packages that have no wheel."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from imgprobe.errors import BadInput
from imgtool.access import indexes
from imgtool.config import config_file
from imgtool.locks import Package, Target, stacks
from imgtool.plan.inputs import BuildHints, Inputs, Resolved
from imgtool.plan.sources import PRETEND_VERSION, own_config
from imgtool.project import Project, git

# This lists the files that a local package, named by its folder, brings into a build.
_FilesOf = Callable[[str], list[str]]
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cxx", ".pyx", ".rs", "CMakeLists.txt", "meson.build")


def inputs(project: Project, resolved: Resolved, files_of: _FilesOf) -> Inputs:
    built = {package.name: package for venv in resolved.venvs for package in venv.packages if not package.wheels}
    installers, spare = stacks.tools(resolved.target.platform, project.access)
    hints = {name: _hints(project, resolved, files_of, package) for name, package in built.items()}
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


def _hints(project: Project, resolved: Resolved, files_of: _FilesOf, package: Package) -> BuildHints:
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
        compiles=not package.folder or listed or bool(extra) or _seems_to_compile(project, files_of, package.folder),
    )


def _seems_to_compile(project: Project, files_of: _FilesOf, folder: str) -> bool:
    requires = config_file.read_toml(project.folder / folder / "pyproject.toml").get("build-system", {}).get("requires")
    return "torch" in str(requires) or any(name.endswith(_COMPILED) for name in files_of(folder))


def completed(inputs: Inputs, project: Project) -> Inputs:
    if project.config.stack:
        return inputs
    packages = {package.name: package for venv in inputs.resolved.venvs for package in venv.packages}
    return replace(
        inputs,
        hints={name: _completed_hints(each, project, packages[name]) for name, each in inputs.hints.items()},
        revision=git.revision(project.folder),
        uv_pin=_uv_pin(inputs, project),
    )


def _completed_hints(known: BuildHints, project: Project, package: Package) -> BuildHints:
    extra = uv_setting(project, "extra-build-dependencies", package) or ()
    matched = tuple(each["requirement"] for each in extra if isinstance(each, dict) and each.get("match-runtime"))
    variables = {**project.config.build_env, **known.env, **own_config(project.config, package.name).env}
    version = None
    if package.folder and not package.version and not any(name.startswith(PRETEND_VERSION) for name in variables):
        version = git.version((project.folder / package.folder).resolve(), package.name)
    return replace(known, match_runtime=matched, git_version=version)


def _uv_pin(inputs: Inputs, project: Project) -> str | None:
    """Return the project's required-version, unless the uv that imgtool puts in an image meets it."""
    written = str(project.uv_settings.get("required-version", "")).strip()
    try:
        required = SpecifierSet(f"=={written}" if written[:1].isdigit() else written)
    except InvalidSpecifier:
        raise BadInput(f"uv's required-version is {written!r}.", 'Write it like ">=0.9,<0.10".') from None
    own = parse_wheel_filename(inputs.installers[inputs.resolved.target.platform].name)[1]
    return None if own in required else str(required)
