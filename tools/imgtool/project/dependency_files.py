"""Decides which files say what to install in a project that has no uv.lock, and how to convert those of other tools."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from imgprobe.errors import BadInput
from imgtool.config import config_file, pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import Config
from imgtool.locks import name_in, pip_inputs, pylock_file
from imgtool.locks.pip_inputs import PROJECT
from imgtool.locks.uv_lock import Lockfile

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
_PLAIN_LIBRARY = re.compile(r"requests|httpx|click|typer|rich|pyyaml|six|flask|django|fastapi|numpy|pandas")
_REQUIREMENTS_FILES = ("*requirements*.txt", "*requirements*.in", "requirements/*.txt")
_USUAL: tuple[str, ...] = ("requirements.txt", "requirements.in")
_USUAL += tuple(f"requirements/{stem}.txt" for stem in ("requirements", "base", "main", "common", "prod", "runtime"))
_MIGRATE = "Convert it with `uvx migrate-to-uv`"
_FREEZE = "pip list --format=freeze > requirements.txt"
# For each format: its files, and the command that writes its packages to requirements.txt.
_EXPORTS = (
    (("pixi.toml", "pixi.lock"), f"pixi run {_FREEZE}"),
    (("environment*.y*ml", "env.y*ml", "conda*.y*ml", "conda*.lock"), f"conda run -n ENVIRONMENT {_FREEZE}"),
    (("pylock.toml", "pylock.*.toml"), "uv venv && uv pip sync {file} && uv pip freeze > requirements.txt"),
    (("setup.py", "setup.cfg"), "uv pip compile {file} -o requirements.txt"),
)
FOR_STACK = "For a built-in stack, give --stack."


def has_project(root: Pyproject) -> bool:
    """The default stack is only for a folder with no project, since building it instead would look like success."""
    if root.is_imgtool:
        return False
    if root.project or "workspace" in root.uv or (root.folder / "uv.lock").is_file() or any(_of_other_tools(root)):
        return True
    texts = [config_file.read_text(root.folder / name) for name in _files(root.folder, _REQUIREMENTS_FILES)]
    return bool(_named_in("\n".join([*root.requirements, *texts])))


def require_in_use(lock: Lockfile, has_config: bool) -> None:
    """Refuse a uv.lock that has no GPU package, if another file of the folder seems to be what the project installs."""
    root, locked = lock.pyproject, {*(entry["name"] for entry in lock.entries), *lock.overridden}
    if not root.path.is_file():
        raise BadInput(f"{lock.folder} has a uv.lock and no pyproject.toml.", f"Restore that file. {FOR_STACK}")
    if has_config or any(map(_GPU_PACKAGE.fullmatch, locked)):
        return
    # A file may be left over from a conversion, so it counts only if it names a package that the lock lacks.
    others = [(name, step) for name, step in _of_other_tools(root) if _names_gpu_package(root, name)]
    for name in _files(root.folder, _REQUIREMENTS_FILES):
        if not all(map(_PLAIN_LIBRARY.fullmatch, _named_in(config_file.read_text(root.folder / name)) - locked)):
            others.append((name, _conversion(root, name)))
    for name, step in others:
        cause = f"{lock.folder} declares its packages in {name}, and has no uv.lock of them for imgtool to read."
        raise BadInput(cause, f"{step}. {FOR_STACK}")


def are_named(config: Config) -> bool:
    return any(venv.requirements is not None for venv in config.venvs.values())


def default_sources(root: Pyproject, config: Config) -> tuple[str, ...]:
    """Return the files of a venv that has no `requirements`. "." is the project itself."""
    folder = root.folder
    if config.venvs and all(venv.requirements is not None for venv in config.venvs.values()):
        return ()
    if are_named(config) and (folder / "uv.lock").is_file():
        raise BadInput(
            "Some venvs name `requirements`, and the others would come from uv.lock. One image cannot mix the two.",
            "Make those requirements a dependency group with `uv add --group NAME -r FILE`, or give them to each venv.",
        )
    for parent in folder.resolve().parents:
        if (parent / "uv.lock").is_file() and folder.resolve() in pyproject.read(parent).members:
            raise BadInput(
                f"{folder.resolve()} is a member of the workspace {parent}, which has the uv.lock.",
                f"Give -C the workspace, and name the member in the venv's `package`. {FOR_STACK}",
            )
    sources = [PROJECT] if root.declares_package or "workspace" in root.uv else []
    sources += _files(folder, _USUAL)[:1]
    if (folder / pylock_file.NAME).is_file():
        return tuple(sources) or _only_other(folder, required=False) or (pylock_file.NAME,)

    _refuse_other_tools(root, sources)
    states_dependencies = root.dependencies or "dependencies" in root.project.get("dynamic", ())
    if sources == [PROJECT] and not states_dependencies and "install_requires" not in str(root.setup_files):
        sources += [name for name in _only_other(folder, required=False) if not pylock_file.is_named(name)]
    return tuple(sources) or _only_other(folder, required=not root.groups)


def lines(folder: Path, config: Config, sources: tuple[str, ...]) -> pip_inputs.RequirementLines:
    """Read the requirements files of every venv."""
    names = [*sources, *(name for venv in config.venvs.values() for name in venv.requirements or ())]
    return pip_inputs.read_requirements(folder / x for x in names if x != PROJECT and not pylock_file.is_named(x))


def _only_other(folder: Path, required: bool) -> tuple[str, ...]:
    names = _files(folder, ("pylock.*.toml", *_REQUIREMENTS_FILES))
    names = [name for name in names if not (name.endswith(".in") and f"{name[:-3]}.txt" in names)]
    if len(names) == 1 or not required:
        return tuple(names) if len(names) == 1 else ()
    if names:
        raise BadInput(
            f"{folder.resolve()} has several files of requirements: {', '.join(names[:8])}.",
            f'Choose in {config_file.NAME}, with a table [venvs.default] that has requirements = ["{names[0]}"].',
        )
    raise BadInput(
        f"{folder.resolve()} has no pyproject.toml with a [project] table, setup.py, requirements file or lock.",
        "Pass --stack to use a built-in stack, or run `uv init` and `uv lock` there.",
    )


def _refuse_other_tools(root: Pyproject, readable: Sequence[str]) -> None:
    """Refuse a file of Poetry, Pipenv, pixi or conda, unless the `readable` files are what the project installs."""
    for name, step in _of_other_tools(root):
        if name.startswith(("setup.", "pylock.")):
            continue
        if step != _MIGRATE and readable and name != pyproject.NAME:
            # A conda environment beside requirements files often only provides Python, or serves the docs.
            own = [each for each in [*readable, pyproject.NAME, "setup.py"] if (root.folder / each).is_file()]
            if any(_names_gpu_package(root, each) for each in own) or not _names_gpu_package(root, name):
                continue
        cause = f"{root.folder.resolve()} declares its packages in {name}, which imgtool cannot read."
        raise BadInput(cause, f"{step}. {FOR_STACK}")


def _of_other_tools(root: Pyproject) -> Iterator[tuple[str, str]]:
    """Yield each such file, with a sentence that says how to make a locked uv project from it."""
    if "poetry" in root.table("tool"):
        yield pyproject.NAME, _MIGRATE
    if "pixi" in root.table("tool"):
        yield pyproject.NAME, _conversion(root, "requirements.txt", f"pixi run {_FREEZE}")
    yield from ((name, _MIGRATE) for name in _files(root.folder, ("poetry.lock", "Pipfile", "Pipfile.lock")))
    for patterns, export in _EXPORTS:
        for name in _files(root.folder, patterns):
            if name != "setup.cfg" or "install_requires" in root.setup_files[name]:
                yield name, _conversion(root, "requirements.txt", export.format(file=shlex.quote(name)))


def _conversion(root: Pyproject, requirements_file: str, export: str | None = None) -> str:
    commands = [export, not root.tables and "uv init --bare", f"uv add -r {shlex.quote(requirements_file)} --no-sync"]
    line = " && ".join(each for each in commands if each)
    if root.tables and not root.project:
        return f"Give pyproject.toml a [project] table with a name and a version, and run `{line}`"
    return f"Convert it with `{line}`"


def _names_gpu_package(root: Pyproject, name: str) -> bool:
    text = root.text if name == pyproject.NAME else config_file.read_text(root.folder / name)
    return any(map(_GPU_PACKAGE.fullmatch, re.findall(r"[a-z][\w-]*", text.lower())))


def _named_in(requirements: str) -> set[str]:
    """Return the packages that these lines name, apart from tooling."""
    entries = [
        line for line in map(str.strip, requirements.splitlines()) if line and not line.startswith(("#", "--hash"))
    ]
    return {name for name in map(name_in, entries) if not _TOOLING.fullmatch(name)}


def _files(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
