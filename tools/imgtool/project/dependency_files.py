"""Decides which files say what to install, in a project that has no uv.lock."""

from collections.abc import Iterator
from pathlib import Path

from imgprobe.errors import BadInput
from imgtool.config import config_file
from imgtool.config.schema import Config
from imgtool.locks import pip_inputs, pylock_file, requirements_files
from imgtool.project import manifests

_USUAL: tuple[str, ...] = ("requirements.txt", "requirements.in")
_USUAL += tuple(f"requirements/{stem}.txt" for stem in ("requirements", "base", "main", "common", "prod", "runtime"))
_OTHERS = ("pylock.*.toml", "*requirements*.txt", "*requirements*.in", "requirements/*.txt")
FOR_STACK = "For a built-in stack, give --stack."


def are_named(config: Config) -> bool:
    return any(venv.requirements is not None for venv in config.venvs.values())


def default_sources(folder: Path, config: Config) -> tuple[str, ...]:
    """Return the files of a venv that has no `requirements`. "." is the project itself."""
    if config.venvs and all(venv.requirements is not None for venv in config.venvs.values()):
        return ()
    if are_named(config) and (folder / "uv.lock").is_file():
        raise BadInput(
            "Some venvs name `requirements`, and the others would come from uv.lock. One image cannot mix the two.",
            "Make those requirements a dependency group with `uv add --group NAME -r FILE`, or give them to each venv.",
        )
    _refuse_workspace_member(folder)
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    has_project = pip_inputs.declares_project(folder) or "workspace" in pyproject.get("tool", {}).get("uv", {})
    sources = [pip_inputs.PROJECT] if has_project else []
    sources += [name for name in _USUAL if (folder / name).is_file()][:1]
    if (folder / pylock_file.NAME).is_file():
        return tuple(sources) or _only_other(folder, required=False) or (pylock_file.NAME,)

    if foreign := manifests.of_other_tool(folder, sources):
        raise BadInput(
            f"{folder.resolve()} declares its packages in {foreign.file}, which imgtool cannot read.",
            f"{foreign.conversion}. {FOR_STACK}",
        )
    if sources == [pip_inputs.PROJECT] and not manifests.states_dependencies(folder):
        sources += [name for name in _only_other(folder, required=False) if not pylock_file.is_named(name)]
    return tuple(sources) or _only_other(folder, required=not pyproject.get("dependency-groups"))


def lines(folder: Path, config: Config, sources: tuple[str, ...]) -> requirements_files.RequirementLines:
    """Read the requirements files of every venv."""
    names = [*sources, *(name for venv in config.venvs.values() for name in venv.requirements or ())]
    files = [name for name in names if name != pip_inputs.PROJECT and not pylock_file.is_named(name)]
    return requirements_files.read(folder / name for name in files)


def _only_other(folder: Path, required: bool) -> tuple[str, ...]:
    names = list(dict.fromkeys(_matching(folder)))
    if len(names) == 1:
        return tuple(names)
    if not required:
        return ()
    if names:
        raise BadInput(
            f"{folder.resolve()} has several files of requirements: {', '.join(names[:8])}.",
            f'Choose in {config_file.NAME}, with a table [venvs.default] that has requirements = ["{names[0]}"].',
        )
    raise BadInput(
        f"{folder.resolve()} has no pyproject.toml with a [project] table, setup.py, requirements file or lock.",
        "Pass --stack to use a built-in stack, or run `uv init` and `uv lock` there.",
    )


def _matching(folder: Path) -> Iterator[str]:
    for path in (path for pattern in _OTHERS for path in sorted(folder.glob(pattern))):
        if path.is_file() and not (path.suffix == ".in" and path.with_suffix(".txt").is_file()):
            yield path.relative_to(folder).as_posix()


def _refuse_workspace_member(folder: Path) -> None:
    own = folder.resolve()
    for parent in own.parents:
        if (parent / "uv.lock").is_file():
            workspace = config_file.read_toml(parent / "pyproject.toml").get("tool", {}).get("uv", {}).get("workspace")
            matches = {
                key: {p for each in globs for p in parent.glob(each)} for key, globs in (workspace or {}).items()
            }
            if own in matches.get("members", set()) - matches.get("exclude", set()):
                raise BadInput(
                    f"{own} is a member of the workspace {parent}, which has the uv.lock.",
                    f"Give -C the workspace, and name the member in the venv's `package`. {FOR_STACK}",
                )
