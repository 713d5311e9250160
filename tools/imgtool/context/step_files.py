"""The files of the context that the config's steps, and its packages' `files` and `patches`, need."""

import fnmatch
import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool.config import config_file
from imgtool.context import Item
from imgtool.context.project_files import ProjectFiles
from imgtool.plan import Plan, PlannedStep, SourceBuild
from imgtool.plan.project_home import in_image
from imgtool.project import Project

_MOUNT = "/step"
_SHELL = "/bin/bash -e"
# One word that can only mean a file of the project.
_SCRIPT_PATH = re.compile(r"[\w.-]+(/[\w.-]+)*\.(sh|bash|py)")


def of_plan(project: Project, source: ProjectFiles, plan: Plan) -> dict[str, Item]:
    root, steps = project.folder.resolve(), (*plan.system_steps, *plan.build_steps, *plan.final_steps)
    # A stack may be built in any folder, which is listed only if something is wanted from it.
    wanted = any(step.config.files for step in steps) or any(b.files or b.package.folder for b in plan.builds)
    names = source.names if wanted or plan.workdir else []
    files: dict[str, Item] = {}
    for step in steps:
        files.update({f"steps/{step.name}/{name}": item for name, item in _of_step(root, names, step, plan)})
    for build in plan.builds:
        files.update(_of_build(root, names, build, plan))
    return files


def _of_step(root: Path, names: Sequence[str], step: PlannedStep, plan: Plan) -> Iterator[tuple[str, Item]]:
    # The files keep their places relative to one another, also those outside the project's folder.
    copies: dict[str, Item] = {}
    for name in _with_link_targets(root, names, _matching(root, names, step.config.files, step.key)):
        copies[name] = root / name
    in_project = step.place == "final" and plan.workdir is not None
    folder = plan.home if in_project else f"{_MOUNT}/files{plan.home}"

    if script := _script_of(root, step):
        text = config_file.read_text(root / script)
        interpreter = text.partition("\n")[0][2:] if text.startswith("#!") else _SHELL
        # The image's own copy can find the files beside it, but one with Windows line ends would not run.
        if in_project and script in names and (root / script).read_bytes() == text.encode():
            path = in_image(plan.home, script)
        else:
            copies[script] = (text.encode(), True)
            path = f"{_MOUNT}/files{in_image(plan.home, script)}"
        command = shlex.join([*interpreter.strip().split(maxsplit=1), path])
    else:
        yield "command", (f"{step.config.run}\n".encode(), False)
        command = f"{_SHELL} {_MOUNT}/command"

    yield f"files{plan.home}", None
    yield from ((f"files{in_image(plan.home, name)}", item) for name, item in copies.items())
    yield "run", (_launcher(step, plan, folder, command).encode(), True)


def _launcher(step: PlannedStep, plan: Plan, folder: str, command: str) -> str:
    lines = ["#!/bin/sh -e", 'export DEBIAN_FRONTEND=noninteractive PATH="$PATH:/tools"']
    # By the final steps, the image itself has these.
    if step.place != "final":
        lines += [f'export {name}={shlex.quote(value)}"${{{name}:+:${name}}}"' for name, value in plan.env_prepend]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in step.config.env.items()]
    lines += [f"cd {shlex.quote(folder)}", f"exec {command}"]
    return "".join(f"{line}\n" for line in lines)


def _script_of(root: Path, step: PlannedStep) -> str | None:
    """Return the script that the step runs, or None if it is a command."""
    text = step.config.script or step.config.run or ""
    is_file = not text.startswith("/") and posixpath.isfile(root / text)
    if is_file:
        return posixpath.normpath(text)
    if step.config.script or ("/" in text and _SCRIPT_PATH.fullmatch(text)):
        raise BadInput(f"`{step.key}` names the script {text}, which is not in {root}.", "Correct that path.")
    return None


def _of_build(root: Path, names: Sequence[str], build: SourceBuild, plan: Plan) -> Iterator[tuple[str, Item]]:
    key, top = f"packages.{build.package.name}", f"package-files/{build.name}"
    for name in _with_link_targets(root, names, _matching(root, names, build.files, key)):
        yield f"{top}/tree{in_image(plan.home, name)}", root / name
    for number, patch in enumerate(build.patches, 1):
        if not (root / patch).is_file():
            raise BadInput(f"`{key}.patches` names {patch}, which is not in {root}.", "Correct that path.")
        content = (root / patch).read_bytes()
        # A patch's other bytes must match the file that it changes, whatever their encoding.
        if json.detect_encoding(content) != "utf-8":
            content = config_file.read_text(root / patch).encode()
        content += b"" if content.endswith(b"\n") else b"\n"
        yield f"{top}/patches/{number:03}-{posixpath.basename(patch)}", (content, False)

    # A package is built without the rest of the project, to which its README or licence may be a link.
    if folder := build.package.folder:
        own = [name for name in names if folder == "." or name.startswith(f"{folder}/")]
        for name in sorted(set(_with_link_targets(root, names, own)) - set(own)):
            yield f"sources/{build.name}{in_image(plan.home, name)}", root / name


def _matching(root: Path, names: Sequence[str], patterns: Sequence[str], key: str) -> list[str]:
    found = []
    for pattern in patterns:
        matches = _at_or_below(names, pattern) or [
            name for name in names if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")
        ]
        if not matches and (root / pattern).exists():
            raise BadInput(
                f"`{key}.files` names {pattern}, which is left out of every build.",
                f"If it is within the project, add !{pattern} to .dockerignore. For a credential, use `secrets`.",
            )
        if not matches:
            remedy = f"{did_you_mean(pattern, names)}Give a path from the project's folder."
            raise BadInput(f"`{key}.files` names {pattern}, which matches nothing in {root}.", remedy)
        found += matches
    return found


def _at_or_below(names: Sequence[str], path: str) -> list[str]:
    if path == ".":
        return [name for name in names if not name.startswith("../")]
    return [name for name in names if name == path or name.startswith(f"{path}/")]


def _with_link_targets(root: Path, names: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """Add what the chosen links point to, as far as that may enter a build."""
    reached, pending = set(), list(chosen)
    while pending:
        if (name := pending.pop()) in reached:
            continue
        reached.add(name)
        if (root / name).is_symlink():
            target = posixpath.normpath(PurePosixPath(name).parent / (root / name).readlink())
            pending += _at_or_below(names, target)
    return sorted(reached)
