"""`imgtool lock`: writes a pylock.toml for each venv of a project that has no uv.lock."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.utils import canonicalize_name

from imgprobe import files
from imgprobe.errors import BadInput
from imgtool.commands import flags
from imgtool.config import config_file, matrix
from imgtool.console import note
from imgtool.layers import digests
from imgtool.locks import Resolution, Target, pylock_file
from imgtool.locks.unlocked import UnlockedProject
from imgtool.project import cells, load_project, resolve


def lock(
    context: typer.Context,
    folder: flags.Folder = Path(),
    platform: flags.Platform = None,
    base: flags.Base = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Choose every version again.")] = False,
    upgrade_package: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Choose this package's version again. Repeatable.")
    ] = None,
    ca_bundle: flags.CaBundle = None,
    verbose: flags.Verbose = False,
) -> int:
    options = flags.project_options(context, folder, ca_bundle)
    config, origin = options.config()
    renewed = {canonicalize_name(each) for each in upgrade_package or ()}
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
            project.lock.relock(name, [] if upgrade else _pins(path, renewed))
        for each in cells.platforms_of(cell):
            target = resolve.target_of(project, each)
            for name, venv in resolve.venv_configs(project).items():
                found.setdefault(project.lock.own_pylock(name), {})[target] = project.lock.venv(name, venv, target)

    resolutions = [each for by_target in found.values() for each in by_target.values()]
    if absent := renewed - {package.name for each in resolutions for package in each.packages}:
        raise BadInput(f"No venv has the package {min(absent)}.", "Check the name, or add it to the requirements.")
    texts = {path: _text(path, by_target) for path, by_target in found.items()}
    for path, text in texts.items():
        before = _versions(path)
        files.write(path, text)
        where = ", ".join(f"Python {target.python} on {target.platform.docker}" for target in found[path])
        note(f"Wrote {path}, for {where}. Commit it, and imgtool will install those versions.")
        if before:
            changes = digests.differences(before, _versions(path))
            note("\n  ".join(["These changed:", *changes]) if changes else "No version changed.")
    return 0


def _refuse_to_replace(path: Path) -> None:
    if path.exists() and config_file.read_toml(path).get("created-by") != pylock_file.CREATOR:
        raise BadInput(f"{path} was not written by imgtool.", "Update it with its own tool, or move it away first.")


def _entries(path: Path) -> list[Mapping[str, Any]]:
    return [each for each in config_file.read_toml(path).get("packages", ()) if "version" in each]


def _pins(path: Path, renewed: Collection[str]) -> list[str]:
    kept = (each for each in _entries(path) if {"wheels", "sdist"} & each.keys() and each["name"] not in renewed)
    return [f"{each['name']}=={each['version']}" for each in kept]


def _versions(path: Path) -> dict[str, str]:
    """A package may have a version for each Python or platform."""
    versions: dict[str, set[str]] = {}
    for each in _entries(path):
        versions.setdefault(each["name"], set()).add(each["version"])
    return {name: " and ".join(sorted(each)) for name, each in versions.items()}


def _text(path: Path, by_target: dict[Target, Resolution]) -> str:
    if len({each.from_base for each in by_target.values()}) > 1:
        raise BadInput(
            f"{path} cannot serve the whole matrix, because its bases do not bring the same packages.",
            "Set `system-site-packages = false` in the venv, or keep one kind of base in the matrix.",
        )
    return pylock_file.dumps(by_target, path.parent)
