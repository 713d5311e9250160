"""What a project's files, its settings for uv and git say about building it and its packages that have no wheel."""

from collections.abc import Callable

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import parse_wheel_filename

from imgprobe.errors import BadInput
from imgtool.access import indexes
from imgtool.config import pyproject
from imgtool.locks import File, Package, stacks
from imgtool.plan.inputs import BuildHints, Inputs, Resolved
from imgtool.plan.sources import PRETEND_VERSION, own_config
from imgtool.project import Project, build_requirements, git

# This lists the files that a local package, named by its folder, brings into a build.
_FilesOf = Callable[[str], list[str]]
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cxx", ".pyx", ".rs", "CMakeLists.txt", "meson.build")


def inputs(project: Project, resolved: Resolved, files_of: _FilesOf) -> Inputs:
    built = {package.name: package for venv in resolved.venvs for package in venv.packages if not package.wheels}
    installers, spare = stacks.tools(resolved.target.platform, project.access)
    is_own = not project.config.stack
    return Inputs(
        resolved,
        installers,
        spare,
        {name: _hints(project, resolved, files_of, package) for name, package in built.items()},
        str(project.pyproject.folder.resolve()),
        indexes.default(project.pyproject if is_own else None),
        git.revision(project.folder) if is_own else None,
        _uv_pin(project, installers[resolved.target.platform]) if is_own else None,
        indexes.python_mirror(),
    )


def _hints(project: Project, resolved: Resolved, files_of: _FilesOf, package: Package) -> BuildHints:
    root, name = project.pyproject, package.name
    listed = name in pyproject.names(root.uv_settings.get("no-build-isolation-package", ()))
    written = root.uv_setting("extra-build-dependencies", name) or ()
    extra = [{"requirement": each} if isinstance(each, str) else each for each in written]
    env, settings = (root.uv_setting(key, name) or {} for key in ("extra-build-variables", "config-settings-package"))
    compiles, version = True, None
    # Only a local folder can be looked into before the build.
    if package.folder:
        own = pyproject.read((project.folder / package.folder).resolve())
        compiles = listed or bool(extra) or "torch" in str(own.table("build-system").get("requires"))
        compiles = compiles or any(file.endswith(_COMPILED) for file in files_of(package.folder))
        variables = {*project.config.build_env, *env, *own_config(project.config, name).env}
        if not package.version and not any(each.startswith(PRETEND_VERSION) for each in variables):
            version = git.version(own, name)
    return BuildHints(
        pinned=resolved.nvcc_uses[name].build_group,
        sees_dependencies=listed or bool(root.uv_settings.get("no-build-isolation")),
        requires=tuple(each["requirement"] for each in extra),
        env=env,
        settings={**root.uv_settings.get("config-settings", {}), **settings},
        compiles=compiles,
        match_runtime=tuple(each["requirement"] for each in extra if each.get("match-runtime")),
        git_version=version,
        locked_requirements=tuple(build_requirements.pins_of(project, package)),
    )


def _uv_pin(project: Project, installer: File) -> str | None:
    """Return the project's required-version, unless the uv that imgtool puts in an image meets it."""
    written = str(project.pyproject.uv_settings.get("required-version", "")).strip()
    try:
        required = SpecifierSet(f"=={written}" if written[:1].isdigit() else written)
    except InvalidSpecifier:
        raise BadInput(f"uv's required-version is {written!r}.", 'Write it like ">=0.9,<0.10".') from None
    return None if parse_wheel_filename(installer.name)[1] in required else str(required)
