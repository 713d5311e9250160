"""Writes a first imgtool.toml, from the project's packages and its Dockerfile."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgprobe import arch, files
from imgprobe.errors import BadInput, MachineLacks
from imgtool.check import base_image
from imgtool.check import check as check_lock
from imgtool.commands import base_choice
from imgtool.config import config_file
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.context import dockerignore
from imgtool.locks import stacks
from imgtool.migration import config_text, dockerfile, placement, training_command
from imgtool.migration.draft import Draft
from imgtool.plan.model import PlannedVenv
from imgtool.project import declarations, default_venvs, lookup, manifests, project_options, resolve
from imgtool.project.project_options import ProjectOptions

_HEADER = "# For imgtool. `imgtool schema` describes every key.\n"
_IDEAS = """# tag = "team/train:latest"
# apt = ["git"]
# setup = ["docker/setup.sh"]
"""


@dataclass(frozen=True)
class DockerfileOptions:
    path: Path | None = None
    ignored: bool = False
    target: str | None = None
    build_args: Mapping[str, str] = field(default_factory=dict)


def init(options: ProjectOptions, old: DockerfileOptions | None = None) -> int:
    folder, path = options.folder, options.folder / config_file.NAME
    _, origin = config_file.find(folder)
    if origin:
        raise BadInput(f"{origin} already contains a config.", "Edit it, or move it away first.")
    flags = config_file.with_flags(Config(), options.settings)
    read, draft = _read_dockerfile(folder, old or DockerfileOptions(), flags.stack is not None)

    keys: dict[str, Any] = {"arch": ["9.0", "10.0", "10.3"], "base": flags.base, **draft.keys}
    if flags.arch:
        # An H200 keeps its name, since its number would stand for an H100.
        keeps_names = not set(flags.systems) <= set(arch.systems(flags.arch))
        keys["arch"] = arch.words(str(options.settings["arch"])) if keeps_names else flags.arch.split(",")
    if options.settings.get("base"):
        keys["base"] = flags.base
    if flags.implied_platforms:
        keys["platforms"] = [each.docker for each in flags.implied_platforms]
    if flags.stack is not None or not (_has_project(folder) or read):
        keys["stack"] = stacks.find(flags.stack or stacks.DEFAULT).name
        keys.pop("venvs", None)
    else:
        try:
            _complete(keys, folder, base_is_free=not options.settings.get("base") and "base" not in draft.keys)
        except (BadInput, MachineLacks) as error:
            # What was read from the Dockerfile is still worth having.
            if not read:
                raise
            note(f"The packages could not be read yet, and `imgtool check` will say the same: {error}")

    todo = [f"{read} {each}" for each in draft.leftovers]
    comments = "".join(f"# TODO: {each}\n" for each in todo)
    text = config_text.dumps(keys, "" if read else _IDEAS)
    job = None if "stack" in keys else training_command.proposal(folder, keys)
    files.write(path, _HEADER + text + (job[1] if job else "") + (f"\n{comments}" if comments else ""), overwrite=False)
    if job:
        note(f"The training job seems to be `{job[0]}`. Builds will simulate it. See `commands.train` in the config.")
    if todo:
        note(f"These parts of {read} are not in the config yet. They are also listed at its end.")
        note("\n".join(f"  {each}" for each in draft.leftovers))
    note(f"Wrote {path}. Next: imgtool check")
    return 0


def _read_dockerfile(folder: Path, old: DockerfileOptions, for_stack: bool) -> tuple[str | None, Draft]:
    """Return the name of the Dockerfile that was read, if any, and what it says."""
    found = [old.path] if old.path else [] if old.ignored or for_stack else dockerfile.find(folder)
    if not found:
        if old.target or old.build_args:
            raise BadInput("--target and --build-arg are about a Dockerfile, and none is read.", "Pass --dockerfile.")
        return None, Draft()
    name, *others = (os.path.relpath(each, folder) for each in found)
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    stages = dockerfile.stages(found[0], old.build_args, public=" ".join([str(pyproject), *os.listdir(folder)]))
    stage = dockerfile.target(stages, old.target) if old.target else placement.default_target(stages)
    note(f"Reading {name}" + (f", up to its stage {stage.name} (see --target)." if len(stages) > 1 else "."))
    if others:
        note(f"--dockerfile chooses another, such as {', '.join(others[:3])}.")
    draft = placement.Placement(folder, found[0], stages, default_venvs.default_groups(pyproject)).draft(stage)
    if (folder / f"{name}{dockerignore.NAME}").is_file():
        draft.keys["dockerignore"] = f"{name}{dockerignore.NAME}"
    return name, draft


def _complete(keys: dict[str, Any], folder: Path, base_is_free: bool) -> None:
    """Add what the packages decide: the Python, the venvs, and a base that has what they need."""
    config = Config.model_validate(keys)
    project = lookup.load(folder, config, config_file.NAME, None)
    resolved = resolve.resolve(project, project_options.platforms_of(config)[0])
    if declarations.venvs_that_need_base_torch(project, resolved) and base_image.has_no_torch(config):
        if not base_is_free:
            raise BadInput(
                f"The project removes torch from its lock, and the base image {config.base} has no torch.",
                "Name a base that has torch, such as NVIDIA's PyTorch image: `imgtool init --base IMAGE`.",
            )
        keys.update(base=base_choice.WITH_TORCH, python=base_choice.PYTHON_WITH_TORCH)
        note(f"The project removes torch from its lock, so the base is {base_choice.WITH_TORCH}.")
        return _complete(keys, folder, base_is_free=False)

    keys.setdefault("python", resolved.target.python)
    kept = list(resolved.venvs)
    if not config.venvs:
        configs = dict(zip(resolved.venvs, resolve.venv_configs(project).items(), strict=True))
        kept = _for_one_cuda(kept)
        keys["venvs"] = {configs[v][0]: configs[v][1].model_dump(exclude_defaults=True, by_alias=True) for v in kept}

    gpus = arch.parse(config.arch).gpus
    lacking = [each for each in check_lock(config, gpus, resolved) if each.id == "check.nvcc" and each.status != "skip"]
    if base_is_free and any(each.subject == venv.path for each in lacking for venv in kept):
        keys["base"] = base_choice.with_nvcc(kept, gpus)
        note(f"Some packages compile CUDA code and the lock has no nvcc, so the base is {keys['base']}.")
    return None


def _for_one_cuda(venvs: list[PlannedVenv]) -> list[PlannedVenv]:
    """An image has one toolkit. Keep the first venv, and those for its CUDA major, or else for the newest."""
    majors = {venv: base_choice.cuda_of(venv)[:1] for venv in venvs}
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


def _has_project(folder: Path) -> bool:
    if manifests.is_imgtool(config_file.read_toml(folder / "pyproject.toml")):
        return False
    return (folder / "pyproject.toml").exists() or manifests.find(folder) is not None
