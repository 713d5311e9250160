"""`imgtool lock`: writes a pylock.toml for each venv of a project that has no uv.lock."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe import files
from imgprobe.errors import BadInput
from imgtool.commands import flags
from imgtool.config import config_file, matrix
from imgtool.console import note
from imgtool.locks import Resolution, Target, pylock_file
from imgtool.locks.unlocked import UnlockedProject
from imgtool.project import cells, load_project, resolve


def lock(
    context: typer.Context,
    folder: flags.Folder = Path(),
    platform: flags.Platform = None,
    base: flags.Base = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Choose every version again.")] = False,
    ca_bundle: flags.CaBundle = None,
    verbose: flags.Verbose = False,
) -> int:
    options = flags.project_options(context, folder, ca_bundle)
    config, origin = options.config()
    found: dict[Path, dict[Target, Resolution]] = {}
    for cell in [each.config for each in matrix.cells(config)] if config.matrix else [config]:
        project = load_project(options.folder, cell, origin or config_file.NAME, options.ca_bundle)
        if not isinstance(project.lock, UnlockedProject):
            raise BadInput(
                f"imgtool is using {project.choice}, and has no lock to write.", "`uv lock` updates a uv.lock."
            )
        for name, venv in resolve.venv_configs(project).items():
            path = project.lock.own_pylock(name)
            for other in {path, project.lock.pylock_of(name, venv) or path}:
                _refuse_to_replace(other)
            project.lock.relock(name, [] if upgrade else _pins(path))
        for each in cells.platforms_of(cell):
            target = resolve.target_of(project, each)
            for name, venv in resolve.venv_configs(project).items():
                found.setdefault(project.lock.own_pylock(name), {})[target] = project.lock.venv(name, venv, target)

    texts = {path: _text(path, by_target) for path, by_target in found.items()}
    for path, text in texts.items():
        files.write(path, text)
        where = ", ".join(f"Python {target.python} on {target.platform.docker}" for target in found[path])
        note(f"Wrote {path}, for {where}. Commit it, and imgtool will install those versions.")
    return 0


def _refuse_to_replace(path: Path) -> None:
    if path.exists() and config_file.read_toml(path).get("created-by") != pylock_file.CREATOR:
        raise BadInput(f"{path} was not written by imgtool.", "Update it with its own tool, or move it away first.")


def _pins(path: Path) -> list[str]:
    entries = config_file.read_toml(path).get("packages", ())
    return [f"{each['name']}=={each['version']}" for each in entries if {"wheels", "sdist"} & each.keys()]


def _text(path: Path, by_target: dict[Target, Resolution]) -> str:
    if len({each.from_base for each in by_target.values()}) > 1:
        raise BadInput(
            f"{path} cannot serve the whole matrix, because its bases do not bring the same packages.",
            "Set `system-site-packages = false` in the venv, or keep one kind of base in the matrix.",
        )
    return pylock_file.dumps(by_target, path.parent)
