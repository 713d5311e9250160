"""`imgtool init`: writes a first imgtool.toml, from the project's packages and its Dockerfile."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from imgprobe import arch as architectures
from imgprobe import files
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.gpus import Gpu
from imgprobe.report.grouping import abridged
from imgprobe.versions import Version, parse
from imgtool import console, migration
from imgtool.check import base_image
from imgtool.check import check as check_lock
from imgtool.commands import flags
from imgtool.config import config_file, pyproject
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.context import dockerignore
from imgtool.locks import stacks
from imgtool.migration import dockerfile, training_command
from imgtool.migration.draft import REQUIREMENTS_FILE, Draft, config_text
from imgtool.plan import PlannedVenv
from imgtool.project import cells, dependency_files, load_project, resolve

_HEADER = "# For imgtool. `imgtool schema` describes every key.\n"
_IDEAS = """# tag = "team/train:latest"
# apt = ["git"]
# setup = ["docker/setup.sh"]
"""

BASE_WITH_TORCH = "nvcr.io/nvidia/pytorch:26.06-py3"
PYTHON_WITH_TORCH = "3.12"
_WITH_NVCC: dict[Version, str] = {
    (12, 6): "nvidia/cuda:12.6.3-devel-ubuntu24.04",
    (12, 8): "nvidia/cuda:12.8.1-devel-ubuntu24.04",
    (12, 9): "nvidia/cuda:12.9.1-devel-ubuntu24.04",
    (13, 0): "nvidia/cuda:13.0.1-devel-ubuntu24.04",
    (13, 2): "nvcr.io/nvidia/cuda-dl-base:26.05-cuda13.2-devel-ubuntu24.04",
}


def init(
    context: typer.Context,
    folder: flags.Folder = Path(),
    stack: flags.Stack = None,
    arch: flags.Arch = None,
    # Not from IMGTOOL_BASE, which describes this machine, and would end up in a file that others share.
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="The base image (default: debian:13-slim).")] = None,
    dockerfile: Annotated[
        Path | None,
        typer.Option("-f", "--dockerfile", exists=True, dir_okay=False, metavar="FILE", help="The Dockerfile to read."),
    ] = None,
    no_dockerfile: Annotated[bool, typer.Option("--no-dockerfile", help="Read no Dockerfile.")] = False,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="The Dockerfile's stage to read.")] = None,
    build_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="The value of one of the Dockerfile's ARGs.")
    ] = None,
    verbose: flags.Verbose = False,
) -> int:
    if wrong := [each for each in build_arg or () if "=" not in each]:
        raise BadInput(f"--build-arg {wrong[0]} has no value.", "Write it as NAME=VALUE.")
    if dockerfile and no_dockerfile:
        raise BadInput("--dockerfile and --no-dockerfile contradict each other.", "Leave one out.")
    values = dict(each.split("=", 1) for each in build_arg or ())
    options, path = flags.project_options(context, folder), folder / config_file.NAME
    _, origin = config_file.find(folder)
    if origin:
        raise BadInput(f"{origin} already contains a config.", "Edit it, or move it away first.")
    given = config_file.with_flags(Config(), options.settings)
    read, draft = None, Draft()
    if (
        found := [dockerfile]
        if dockerfile
        else []
        if no_dockerfile or given.stack is not None
        else migration.dockerfile.find(folder)
    ):
        read, draft = _read_dockerfile(folder, found, target, values)
    elif target or values:
        raise BadInput("--target and --build-arg are about a Dockerfile, and none is read.", "Pass --dockerfile.")

    keys: dict[str, Any] = {"arch": ["9.0", "10.0", "10.3"], "base": given.base, **draft.keys}
    if given.arch:
        # An H200 keeps its name, since its number would stand for an H100.
        keeps_names = not set(given.systems) <= set(architectures.systems(given.arch))
        keys["arch"] = architectures.words(str(options.settings["arch"])) if keeps_names else given.arch.split(",")
    if options.settings.get("base"):
        keys["base"] = given.base
    if given.implied_platforms:
        keys["platforms"] = [each.docker for each in given.implied_platforms]
    if draft.requirements:
        lines = sorted(draft.requirements.values(), key=lambda line: not line.startswith("--"))
        _write_requirements(folder / REQUIREMENTS_FILE, f"# What {read} installs by name.\n" + "\n".join(lines) + "\n")
    if read and not (folder / "uv.lock").is_file():
        # With no venv, there would be one for each extra that conflicts with another.
        keys.setdefault("venvs", {"default": {}})
    if given.stack is not None or not (dependency_files.has_project(pyproject.read(folder)) or read):
        keys["stack"] = stacks.find(given.stack or stacks.DEFAULT).name
        keys.pop("venvs", None)
    else:
        try:
            with console.heartbeat(), console.doing("asking uv for the packages' versions."):
                _complete(keys, folder, base_is_free=not options.settings.get("base") and "base" not in draft.keys)
        except (BadInput, MachineLacks) as error:
            # What was read from the Dockerfile is still worth having.
            if not read:
                raise
            note(f"The packages could not be read yet, and `imgtool check` will say the same: {error}")

    todo = [f"{read} {each}" for each in draft.leftovers]
    comments = "".join(f"# TODO: {each}\n" for each in todo)
    text = config_text(keys, "" if read else _IDEAS)
    job = None if "stack" in keys else training_command.proposal(folder, keys)
    files.write(path, _HEADER + text + (job[1] if job else "") + (f"\n{comments}" if comments else ""), overwrite=False)
    if job:
        note(f"The training job seems to be `{job[0]}`. Builds will simulate it. See `commands.train` in the config.")
    chosen = [each for each in keys.get("venvs", {}).values() if each.get("extras") or each.get("all-extras")]
    if "stack" not in keys and not chosen and (extras := pyproject.read(folder).extra_names):
        note(f"None of the project's extras is installed. The venv's `extras` can name: {', '.join(extras)}.")
    if todo:
        note(f"These parts of {read} are not in the config yet. `check` fails until their TODO lines there are gone.")
        note("\n".join(f"  {each}" for each in draft.leftovers))
    note(f"Wrote {path}. Next: imgtool check")
    return 0


def _write_requirements(path: Path, text: str) -> None:
    """An earlier `init` may have written the same."""
    if not path.is_file() or config_file.read_text(path) != text:
        files.write(path, text, overwrite=False)
    note(f"Wrote {path}, with the packages that the Dockerfile installs by name.")


def _read_dockerfile(folder: Path, found: list[Path], target: str | None, values: dict[str, str]) -> tuple[str, Draft]:
    """Return the name of the first Dockerfile, and what it says."""
    name, *others = (os.path.relpath(each, folder) for each in found)
    root = pyproject.read(folder)
    stages = dockerfile.stages(found[0], values, public=" ".join([str(root.tables), *os.listdir(folder)]))
    stage = dockerfile.target(stages, target) if target else migration.default_target(stages)
    note(f"Reading {name}" + (f", up to its stage {stage.name} (see --target)." if len(stages) > 1 else "."))
    if others:
        note(f"--dockerfile chooses another: {abridged(others, 8)}.")
    draft = migration.Placement(folder, found[0], stages, root.default_groups).draft(stage)
    if (folder / f"{name}{dockerignore.NAME}").is_file():
        draft.keys["dockerignore"] = f"{name}{dockerignore.NAME}"
    return name, draft


def _complete(keys: dict[str, Any], folder: Path, base_is_free: bool) -> None:
    """Add what the packages decide: the Python, the venvs, and a base that has what they need."""
    config = Config.model_validate(keys)
    project = load_project(folder, config, config_file.NAME, None)
    resolved = resolve.resolve(project, cells.platforms_of(config)[0])
    if resolved.base_torch and base_image.has_no_torch(config):
        if not base_is_free:
            raise BadInput(
                f"The project removes torch from its lock, and the base image {config.base} has no torch.",
                "Name a base that has torch, such as NVIDIA's PyTorch image: `imgtool init --base IMAGE`.",
            )
        keys.update(base=BASE_WITH_TORCH, python=PYTHON_WITH_TORCH)
        note(f"The project removes torch from its lock, so the base is {BASE_WITH_TORCH}.")
        return _complete(keys, folder, base_is_free=False)

    keys.setdefault("python", resolved.target.python)
    kept = list(resolved.venvs)
    if not config.venvs:
        configs = dict(zip(resolved.venvs, resolve.venv_configs(project).items(), strict=True))
        kept = _for_one_cuda(kept)
        keys["venvs"] = {configs[v][0]: configs[v][1].model_dump(exclude_defaults=True, by_alias=True) for v in kept}

    gpus = architectures.parse(config.arch).gpus
    lacking = [each for each in check_lock(config, gpus, resolved) if each.id == "check.nvcc" and each.status != "skip"]
    if base_is_free and any(each.subject == venv.path for each in lacking for venv in kept):
        keys["base"] = base_with_nvcc(kept, gpus)
        note(f"Some packages compile CUDA code and the lock has no nvcc, so the base is {keys['base']}.")
    return None


def _for_one_cuda(venvs: list[PlannedVenv]) -> list[PlannedVenv]:
    """An image has one toolkit. Keep the first venv, and those for its CUDA major, or else for the newest."""
    majors = {venv: cuda_of(venv)[:1] for venv in venvs}
    major = majors[venvs[0]] or max(majors.values())
    kept = venvs[:1]
    for venv in venvs[1:]:
        build = venv.versions.get("torch", "").partition("+")[2]
        if build.startswith(("cpu", "rocm", "xpu")) or "libtpu" in venv.versions:
            note(f"The venv {venv.name} is left out, because it is not for NVIDIA's GPUs.")
        elif majors[venv] not in ((), major):
            note(f"The venv {venv.name} is left out, because it is for CUDA {majors[venv][0]} and not {major[0]}.")
        else:
            kept.append(venv)
    return kept


def cuda_of(venv: PlannedVenv) -> Version:
    """Return the release of the venv's CUDA runtime, or nothing if it has none."""
    names = ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")
    of_torch = [name for name in names if name in venv.requires.get("torch", ())]
    return next((parse(venv.versions[name])[:2] for name in of_torch or names if name in venv.versions), ())


def base_with_nvcc(venvs: Sequence[PlannedVenv], gpus: Sequence[Gpu]) -> str:
    """torch compiles extensions only with an nvcc of its own major. Within that, nvcc must know every target."""
    runtime = next(filter(None, map(cuda_of, venvs)), (13, 0))
    needed = max([runtime, *(gpu.first_cuda for gpu in gpus)])
    releases = [each for each in _WITH_NVCC if each[0] == runtime[0]] or list(_WITH_NVCC)
    return _WITH_NVCC[next((each for each in releases if each >= needed), releases[-1])]
