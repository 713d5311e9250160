"""Decides which files say what to install in a project that has no uv.lock, and how to convert those of other tools."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgtool.config import config_file
from imgtool.config.schema import Config
from imgtool.locks import pip_inputs, pylock_file

# A lock lists every package, so a GPU project has one of these in it.
_GPU_PACKAGE = re.compile(
    r"(py)?torch.*|.*triton.*|jax.*|tensorflow.*|paddlepaddle.*|nvidia-.*|.*cuda.*|cupy.*|.*-cu1[0-9]|.*-gpu|warp-lang"
)
# Without a lock, any other package may depend on torch.
_TOOLING = re.compile(
    r"gpu-imgtool|uv|pip|setuptools|wheel|build|twine|pytest.*|coverage|tox|nox|ruff|black|isort|flake8.*|pylint|mypy"
    r"|pre-commit|sphinx.*|mkdocs.*"
)
# These make a folder a project, but a lock that lacks them does not lack a GPU package.
_PLAIN_LIBRARIES = (
    "requests",
    "httpx",
    "click",
    "typer",
    "rich",
    "pyyaml",
    "six",
    "flask",
    "django",
    "fastapi",
    "numpy",
    "pandas",
)
_REQUIREMENTS_FILES = ("requirements.txt", "*requirements*.txt", "*requirements*.in", "requirements/*.txt")
_MIGRATE = "Convert it with `uvx migrate-to-uv`"
_FREEZE = "pip list --format=freeze > requirements.txt"
# For each format: its files, and the command that writes its packages to requirements.txt.
_EXPORTS = (
    (("pixi.toml", "pixi.lock"), f"pixi run {_FREEZE}"),
    (("environment*.y*ml", "env.y*ml", "conda*.y*ml", "conda*.lock"), f"conda run -n ENVIRONMENT {_FREEZE}"),
    (("pylock.toml", "pylock.*.toml"), "uv venv && uv pip sync {file} && uv pip freeze > requirements.txt"),
    (("setup.py",), "uv pip compile setup.py -o requirements.txt"),
)

_USUAL: tuple[str, ...] = ("requirements.txt", "requirements.in")
_USUAL += tuple(f"requirements/{stem}.txt" for stem in ("requirements", "base", "main", "common", "prod", "runtime"))
_OTHERS = ("pylock.*.toml", "*requirements*.txt", "*requirements*.in", "requirements/*.txt")
FOR_STACK = "For a built-in stack, give --stack."


@dataclass(frozen=True)
class DependencyFile:
    file: str
    conversion: str
    """This sentence, which has no full stop, says how to make a locked uv project from the file."""


def is_imgtool(pyproject: Mapping[str, Any]) -> bool:
    return bool(pyproject.get("project", {}).get("name") == "gpu-imgtool")


def names_gpu_package(names: Iterable[str]) -> bool:
    return any(_GPU_PACKAGE.fullmatch(name) for name in names)


def requirements(pyproject: Mapping[str, Any]) -> list[str]:
    """Return the requirements of the project, of its extras and of its dependency groups."""
    project = pyproject.get("project", {})
    lists = [
        project.get("dependencies", ()),
        *project.get("optional-dependencies", {}).values(),
        *pyproject.get("dependency-groups", {}).values(),
        pyproject.get("tool", {}).get("uv", {}).get("dev-dependencies", ()),
    ]
    return [each for entries in lists for each in entries if isinstance(each, str)]


def _name_in(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0])


def find_manifest(folder: Path, locked: Collection[str] | None = None) -> DependencyFile | None:
    """Return a file that declares packages which may be a GPU project's. `locked` are those in the folder's uv.lock."""
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    tools = pyproject.get("tool", {})
    others = list(_other_formats(folder, pyproject))
    if locked is not None:
        # A file may be left over from a conversion, so it counts only if it names a GPU package that the lock lacks.
        others = [each for each in others if names_gpu_package(_words(folder / each.file))]
    if others and tools.keys() & {"poetry", "pixi"}:
        return others[0]

    dynamic = "dependencies" in pyproject.get("project", {}).get("dynamic", ())
    unlisted = locked is None and (dynamic or "workspace" in tools.get("uv", {}))
    harmless = () if locked is None else (*locked, *_PLAIN_LIBRARIES)
    if unlisted or _may_need_gpu(requirements(pyproject), harmless):
        return DependencyFile("pyproject.toml", "Run `uv lock` there, or for a workspace member give -C the workspace")
    for name in _files(folder, _REQUIREMENTS_FILES):
        if _may_need_gpu(config_file.read_text(folder / name).splitlines(), harmless):
            return DependencyFile(name, _conversion(pyproject, name))
    return others[0] if others else None


def of_other_tool(folder: Path, readable: Sequence[str]) -> DependencyFile | None:
    """Return a file of Poetry, Pipenv, pixi or conda, unless the `readable` files are what the project installs."""
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    for other in _other_formats(folder, pyproject):
        if other.file.startswith(("setup.", "pylock.")):
            continue
        if not other.conversion.startswith(_MIGRATE) and readable and other.file != "pyproject.toml":
            # A conda environment beside requirements files often only provides Python, or serves the docs.
            texts = [name for name in [*readable, "pyproject.toml", "setup.py"] if (folder / name).is_file()]
            has_gpu = any(names_gpu_package(_words(folder / name)) for name in texts)
            if has_gpu or not names_gpu_package(_words(folder / other.file)):
                continue
        return other
    return None


def states_dependencies(folder: Path) -> bool:
    project = config_file.read_toml(folder / "pyproject.toml").get("project", {})
    scripts = [config_file.read_text(folder / name) for name in _files(folder, ("setup.py", "setup.cfg"))]
    stated = project.get("dependencies") or "dependencies" in project.get("dynamic", ())
    return bool(stated) or any("install_requires" in text for text in scripts)


def _words(path: Path) -> list[str]:
    return re.findall(r"[a-z][\w-]*", config_file.read_text(path).lower())


def _other_formats(folder: Path, pyproject: Mapping[str, Any]) -> Iterator[DependencyFile]:
    tools = pyproject.get("tool", {})
    if "poetry" in tools:
        yield DependencyFile("pyproject.toml", _MIGRATE)
    if "pixi" in tools:
        yield DependencyFile("pyproject.toml", _conversion(pyproject, "requirements.txt", f"pixi run {_FREEZE}"))
    for name in _files(folder, ("poetry.lock", "Pipfile", "Pipfile.lock")):
        yield DependencyFile(name, _MIGRATE)
    for patterns, export in _EXPORTS:
        for name in _files(folder, patterns):
            yield DependencyFile(
                name, _conversion(pyproject, "requirements.txt", export.format(file=shlex.quote(name)))
            )
    for name in _files(folder, ("setup.cfg",)):
        if "install_requires" in config_file.read_text(folder / name):
            export = "uv pip compile setup.cfg -o requirements.txt"
            yield DependencyFile(name, _conversion(pyproject, "requirements.txt", export))


def _files(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _may_need_gpu(lines: Iterable[str], harmless: Collection[str]) -> bool:
    entries = [line for line in map(str.strip, lines) if line and not line.startswith(("#", "--hash"))]
    return any(name not in harmless and not _TOOLING.fullmatch(name) for name in map(_name_in, entries))


def _conversion(pyproject: Mapping[str, Any], requirements_file: str, export: str | None = None) -> str:
    commands = [export] if export else []
    if not pyproject:
        commands.append("uv init --bare")
    commands.append(f"uv add -r {shlex.quote(requirements_file)} --no-sync")
    if pyproject and "project" not in pyproject:
        return f"Give pyproject.toml a [project] table with a name and a version, and run `{' && '.join(commands)}`"
    return f"Convert it with `{' && '.join(commands)}`"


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

    if foreign := of_other_tool(folder, sources):
        raise BadInput(
            f"{folder.resolve()} declares its packages in {foreign.file}, which imgtool cannot read.",
            f"{foreign.conversion}. {FOR_STACK}",
        )
    if sources == [pip_inputs.PROJECT] and not states_dependencies(folder):
        sources += [name for name in _only_other(folder, required=False) if not pylock_file.is_named(name)]
    return tuple(sources) or _only_other(folder, required=not pyproject.get("dependency-groups"))


def lines(folder: Path, config: Config, sources: tuple[str, ...]) -> pip_inputs.RequirementLines:
    """Read the requirements files of every venv."""
    names = [*sources, *(name for venv in config.venvs.values() for name in venv.requirements or ())]
    files = [name for name in names if name != pip_inputs.PROJECT and not pylock_file.is_named(name)]
    return pip_inputs.read_requirements(folder / name for name in files)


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
