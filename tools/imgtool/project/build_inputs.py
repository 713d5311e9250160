"""Adds to a plan's inputs what comes from git and from the project's settings for uv."""

from dataclasses import replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import parse_wheel_filename

from imgprobe.errors import BadInput
from imgtool.locks.packages import Package
from imgtool.plan.inputs import BuildHints, Inputs
from imgtool.plan.sources import PRETEND_VERSION, own_config
from imgtool.project import git_versions, hints
from imgtool.project.lookup import Project


def completed(inputs: Inputs, project: Project) -> Inputs:
    if project.config.stack:
        return inputs
    packages = {package.name: package for venv in inputs.resolved.venvs for package in venv.packages}
    return replace(
        inputs,
        hints={name: _completed_hints(each, project, packages[name]) for name, each in inputs.hints.items()},
        revision=git_versions.revision(project.folder),
        uv_pin=_uv_pin(inputs, project),
    )


def _completed_hints(known: BuildHints, project: Project, package: Package) -> BuildHints:
    extra = hints.uv_setting(project, "extra-build-dependencies", package) or ()
    matched = tuple(each["requirement"] for each in extra if isinstance(each, dict) and each.get("match-runtime"))
    variables = {**project.config.build_env, **known.env, **own_config(project.config, package.name).env}
    version = None
    if package.folder and not package.version and not any(name.startswith(PRETEND_VERSION) for name in variables):
        version = git_versions.version((project.folder / package.folder).resolve(), package.name)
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
