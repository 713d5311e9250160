"""What a project's files, uv's settings and git say about building each package that has no wheel.

That includes the versions of what builds it, such as setuptools. Neither uv.lock nor pylock.toml has a place for those,
so they are locked in a file of their own.
"""

import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import tomlkit
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import parse_wheel_filename
from pydantic import TypeAdapter, ValidationError

from imgprobe.errors import BadInput
from imgtool import uv
from imgtool.access import indexes, placeholders
from imgtool.config import config_file, pyproject
from imgtool.locks import File, Package, name_in, stacks
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import BuildHints, Inputs, Resolved
from imgtool.plan.sources import PRETEND_VERSION, own_config
from imgtool.project import Project, cuda_sources, git

# This lists the files that a local package, named by its folder, brings into a build.
_FilesOf = Callable[[str], list[str]]
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cxx", ".pyx", ".rs", "CMakeLists.txt", "meson.build")
LOCK_NAME = "imgtool-build.lock"
_HEADER = "# `imgtool lock` wrote this. It has the build requirements of each package that is built from source.\n"
# These come from the project's own lock, as docker/runtime/build_wheel.py has it.
_FROM_THE_VENV = re.compile(r"torch|triton|nvidia-.*|cuda-toolkit")
_LEGACY = ("setuptools", "wheel")

# Each entry has `asked`, the requirements, and `pins`, the versions that met them.
Entries = dict[str, dict[str, list[str]]]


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
        locked_requirements=tuple(_pins_of(project, package)),
    )


def _uv_pin(project: Project, installer: File) -> str | None:
    """Return the project's required-version, unless the uv that imgtool puts in an image meets it."""
    written = str(project.pyproject.uv_settings.get("required-version", "")).strip()
    try:
        required = SpecifierSet(f"=={written}" if written[:1].isdigit() else written)
    except InvalidSpecifier:
        raise BadInput(f"uv's required-version is {written!r}.", 'Write it like ">=0.9,<0.10".') from None
    return None if parse_wheel_filename(installer.name)[1] in required else str(required)


def read_lock(folder: Path) -> Entries:
    try:
        return TypeAdapter(Entries).validate_python(config_file.read_toml(folder / LOCK_NAME))
    except ValidationError:
        raise BadInput(f"{folder / LOCK_NAME} is damaged.", "Remove it, and run `imgtool lock`.") from None


def _pins_of(project: Project, package: Package) -> list[str]:
    """A project that has no such file is not asked for one."""
    if project.config.stack or not (project.folder / LOCK_NAME).is_file():
        return []
    entry = read_lock(project.folder).get(_key(package))
    # Only a local package's requirements can change while its version stays.
    if entry is None or (package.folder and entry.get("asked") != _asked(project, package)):
        cause = f"{project.folder / LOCK_NAME} is out of date: it does not have what builds {_key(package)} now."
        raise BadInput(cause, "Run `imgtool lock`, which keeps the versions that still fit.")
    return entry.get("pins", [])


def locked(project: Project, venvs: Sequence[PlannedVenv], renewed: Collection[str] | None) -> Entries:
    """Earlier versions are kept, apart from those of the packages in `renewed`. None renews them all."""
    earlier, found = {} if renewed is None else read_lock(project.folder), {}
    for venv in venvs:
        for package in (each for each in venv.packages if not each.wheels):
            kept = [x for x in earlier.get(_key(package), {}).get("pins", ()) if name_in(x) not in (renewed or ())]
            in_venv = [f"{each.name}=={each.version}" for each in venv.packages if each.index and each.wheels]
            asked = _asked(project, package)
            pins = _resolved(project, package, asked, kept or in_venv, min(each.python for each in venvs))
            found[_key(package)] = {"asked": asked, "pins": pins}
    return found


def lock_text(entries: Mapping[str, Mapping[str, list[str]]]) -> str:
    def listed(lines: list[str]) -> object:
        return tomlkit.item(lines).multiline(len(lines) > 1)

    return _HEADER + tomlkit.dumps({key: {k: listed(x) for k, x in entries[key].items()} for key in sorted(entries)})


def _key(package: Package) -> str:
    return (
        package.name if package.folder else f"{package.name} {package.git.commit if package.git else package.version}"
    )


def _asked(project: Project, package: Package) -> list[str]:
    scripts = cuda_sources.scripts_of(project, package, download=True)
    if not scripts:
        # Versions that were guessed could contradict what it asks for.
        return []
    try:
        system = tomllib.loads(scripts.get("pyproject.toml", "")).get("build-system", {})
    except ValueError:
        # Its build reports that.
        system = {}
    extra = project.pyproject.uv_setting("extra-build-dependencies", package.name) or ()
    asked = [*system.get("requires", _LEGACY), *own_config(project.config, package.name).requires]
    asked += [each for each in extra if isinstance(each, str)]
    # imgtool gives a compile ninja, and hatchling asks for editables only once it runs.
    asked += ["ninja"] * (not package.folder or "setup.py" in scripts)
    asked += ["editables"] * (package.editable and "hatchling" in system.get("build-backend", ""))
    return [each for each in dict.fromkeys(asked) if not _FROM_THE_VENV.fullmatch(name_in(each))]


def _resolved(project: Project, package: Package, asked: list[str], preferred: list[str], python: str) -> list[str]:
    constraints = project.pyproject.uv_requirements("build-constraint-dependencies")
    with tempfile.TemporaryDirectory() as scratch:
        for name, lines in (("asked", asked), ("chosen", preferred), ("constraints", constraints)):
            Path(scratch, f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
        command = ["pip", "compile", f"{scratch}/asked.txt", f"--constraints={scratch}/constraints.txt", "--no-config"]
        command += [f"--output-file={scratch}/chosen.txt", "--universal", "--no-header", "--no-annotate"]
        command += [f"--python={sys.executable}", f"--python-version={python}"]
        # A build reads no settings of uv's either, and takes its requirements from this index alone.
        index = indexes.default(project.pyproject)
        Path(scratch, "netrc").write_text(project.access.netrc([index] if index else []))
        env = {**stacks.trust(project.access), "UV_DEFAULT_INDEX": index and placeholders.expanded(index)}
        env["NETRC"] = f"{scratch}/netrc"
        try:
            listing = uv.run(Path(scratch), *command, env=env)
        except uv.UvFailed as error:
            cause = f"uv cannot resolve what builds {package.name}: {project.access.redact(str(error))}"
            raise BadInput(cause, "Check the network, and that package's [build-system] requires.") from None
    return [line for line in listing.splitlines() if "==" in line and not _FROM_THE_VENV.fullmatch(name_in(line))]
