"""Works out what goes into each stage of a build, by content and never by a file's size or time."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from imgtool.config import config_file
from imgtool.context import Item, project_files
from imgtool.plan import Plan, PlannedStep, SourceBuild
from imgtool.project import Project
from imgtool.store import digest, file_digest
from imgtool.store.image_inputs import ImageInputs

SYSTEM = "system"
BASE_CONTENT = "the base's content"
# These scripts run in a compile's own stages, and these templates describe none of those.
_COMPILE_SCRIPTS = ("build_wheel.py", "link_cuda.py", "apply-patches", "fetch-git", "unpack", "on-demand")
_LATER_TEMPLATES = ("image.j2", "spare.j2", "patch.j2")


def of_files(files: Mapping[str, Item]) -> dict[str, str]:
    """Return what the context would have under each name: its kind, its content, and whether it is executable."""
    return {name: _digest(item) for name, item in files.items()}


def in_context(folder: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return the digests of these files of a context that has been written, and of all in these folders."""
    found = [each for path in paths for each in (folder / path, *(folder / path).rglob("*"))]
    return {each.relative_to(folder).as_posix(): _digest(each) for each in found}


def _digest(item: Item) -> str:
    if isinstance(item, tuple):
        return f"{hashlib.sha256(item[0]).hexdigest()} {item[1]}"
    if item is not None and item.is_symlink():
        return f"link {os.readlink(item)}"
    if item is None or item.is_dir():
        return "folder"
    return f"{file_digest(item)} {bool(item.stat().st_mode & 0o100)}"


def of_plan(project: Project, plan: Plan, context: Mapping[str, str], base_id: str | None) -> ImageInputs:
    """`context` has the digests of the context's files."""
    parts = {SYSTEM: {"the base": plan.base, "Python": plan.python_request}}
    if base_id:
        parts[SYSTEM][BASE_CONTENT] = digest(base_id)
    for layer in plan.layers:
        parts[layer.name] = {package.name: package.version for package in layer.packages}
    for build in plan.builds:
        parts[f"compile-{build.name}"] = of_source_build(project, plan, build, context, None)
    for step in (*plan.system_steps, *plan.build_steps, *plan.final_steps):
        parts[step.key] = {"its command or files": digest(_below(f"steps/{step.name}", context))}

    root = project.folder.resolve()
    folders = {each: os.path.normpath(root / posixpath.relpath(each, plan.home)) for each in plan.project_folders}
    read = [] if project.config.stack else [*project.lock.files, root / config_file.NAME]
    return ImageInputs(
        parts,
        _below("project", context),
        folders if plan.workdir else {},
        {str(Path(path).absolute()): file_digest(Path(path)) for path in read},
    )


def of_source_build(
    project: Project, plan: Plan, build: SourceBuild, context: Mapping[str, str], base_id: str | None
) -> dict[str, str]:
    """Two builds that agree on all of this make wheels that can stand in for each other.

    This is what the compile's stages give BuildKit, without the addresses of mirrors. `base_id` is that of the image
    which compiles run on.
    """
    package, builder = build.package, build.builder
    parts = [builder.needs, *(part for layer in builder.layers for part in layer.parts if part.venv is build.venvs[0])]
    locked = {each.name: each.version for part in parts for each in part.packages}
    base = plan.build_base or plan.base
    # A mirror's address changes nothing in a wheel.
    env = {name: value for name, value in build.env if name != "UV_DEFAULT_INDEX"}
    found = {
        "version": package.version,
        "source": digest(_source_of(build, context)),
        "Python": plan.python_request,
        "platform": plan.platform.docker,
        "the base": base,
    }
    if base_id:
        found[BASE_CONTENT] = digest(base_id)
    if build.compiles:
        compiler = next((version for name, version in locked.items() if name.startswith("nvidia-cuda-nvcc")), "wheels")
        found["torch"] = locked.get("torch") or ("the base's" if build.venvs[0].system_site_packages else "none")
        found["toolkit"] = compiler if builder.toolkit else "the base's"
        found["targets"] = env.get("TORCH_CUDA_ARCH_LIST", "any")

    wheels = {
        file.name: context.get(f"locks/{stage}/{file.name}") if file.local else file.checksum or file.url
        for stage, part in plan.locks
        if part in parts
        for each in part.packages
        for file in each.wheels
    }
    scripts = [*_COMPILE_SCRIPTS, *filter(None, [build.prepare])]
    settings = [env, dict(build.config_settings), build.requires, build.nvcc_threads, plan.secrets, plan.ssh]
    digested = {
        "build settings": settings,
        "its build environment": [wheels, builder.prefix, build.folder, build.venvs[0].system_site_packages],
        "apt": plan.apt,
        "build-apt": plan.build_apt,
        "steps.system": _of_steps(plan.system_steps, context),
        "steps.build": _of_steps(plan.build_steps, context),
        "env-prepend": plan.env_prepend,
        "templates": {
            name: text for name, text in project_files.templates(project).items() if name not in _LATER_TEMPLATES
        },
        "imgtool's scripts": [context[f"tools/{name}"] for name in scripts],
    }
    return found | {name: digest(value) for name, value in digested.items()}


def _source_of(build: SourceBuild, context: Mapping[str, str]) -> list[object]:
    package = build.package
    return [
        asdict(replace(package.git, url="", revision=None)) if package.git else None,
        (package.sdist.checksum or package.sdist.url) if package.sdist and not package.sdist.local else None,
        package.subdirectory,
        # An archive of a local repository is named by its commit.
        {} if package.git else _below(f"sources/{build.name}", context),
        _below(f"package-files/{build.name}", context),
    ]


def _of_steps(steps: Sequence[PlannedStep], context: Mapping[str, str]) -> list[dict[str, str]]:
    """A step's folder in the context has its command, its environment variables and its files."""
    return [_below(f"steps/{step.name}", context) for step in steps]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Describe each change, as in `idna 3.9 to 3.10`."""
    found = []
    for name in {**new, **old}:
        if name not in old:
            found.append(f"{name} {'' if _is_digest(new[name]) else new[name]}".rstrip() + " is new")
        elif name not in new:
            found.append(f"{name} is gone")
        elif old[name] != new[name]:
            found.append(f"{name} changed" if _is_digest(new[name]) else f"{name} {old[name]} to {new[name]}")
    return found


def _is_digest(value: str) -> bool:
    return len(value.partition(" ")[0]) == 64


def _below(top: str, context: Mapping[str, str]) -> dict[str, str]:
    return {name.removeprefix(top): each for name, each in context.items() if name.startswith(f"{top}/")}
