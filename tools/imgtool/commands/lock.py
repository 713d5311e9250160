"""`imgtool lock`: writes a pylock.toml for each venv of a project that has no uv.lock, and locks its source builds."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.utils import canonicalize_name

from imgprobe import files
from imgprobe.errors import BadInput
from imgtool.commands import flags
from imgtool.config import config_file, matrix
from imgtool.config.schema import VenvConfig
from imgtool.console import note
from imgtool.layers import digests
from imgtool.locks import Resolution, Target, name_in, pylock_file
from imgtool.locks.unlocked import UnlockedProject
from imgtool.project import build_hints, cells, load_project, resolve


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
    builds: build_hints.Entries = {}
    for cell in [each.config for each in matrix.cells(config)] if config.matrix else [config]:
        project = load_project(options.folder, cell, origin or config_file.NAME, options.ca_bundle)
        unlocked = project.lock if isinstance(project.lock, UnlockedProject) else None
        venvs = resolve.venv_configs(project)
        if unlocked:
            _relock(unlocked, venvs, None if upgrade else renewed)
        for each in () if cell.stack else cells.platforms_of(cell):
            resolved = resolve.resolve(project, each)
            builds |= build_hints.locked(project, resolved.venvs, None if upgrade else renewed)
            if unlocked:
                for name, venv in venvs.items():
                    by_target = found.setdefault(unlocked.own_pylock(name), {})
                    by_target[resolved.target] = unlocked.venv(name, venv, resolved.target)
        if not unlocked and not builds:
            raise BadInput(
                f"imgtool is using {project.choice}, and has no lock to write.", "`uv lock` updates a uv.lock."
            )

    resolutions = [each for by_target in found.values() for each in by_target.values()]
    known = {package.name for each in resolutions for package in each.packages}
    if absent := renewed - known - {name_in(pin) for entry in builds.values() for pin in entry["pins"]}:
        step = "Check the name, or add it to the requirements." if found else "`uv lock` updates a uv.lock."
        raise BadInput(f"No venv has the package {min(absent)}, in a lock that imgtool writes.", step)
    texts = {path: _text(path, by_target) for path, by_target in found.items()}
    for path, text in texts.items():
        before = _versions(path)
        files.write(path, text)
        where = ", ".join(f"Python {target.python} on {target.platform.docker}" for target in found[path])
        note(f"Wrote {path}, for {where}. Commit it, and imgtool will install those versions.")
        if before:
            changes = digests.differences(before, _versions(path))
            note("\n  ".join(["These changed:", *changes]) if changes else "No version changed.")
    _write_builds(options.folder, builds)
    return 0


def _relock(project: UnlockedProject, venvs: Mapping[str, VenvConfig], renewed: Collection[str] | None) -> None:
    """None renews every package."""
    for name, venv in venvs.items():
        path = project.own_pylock(name)
        for other in {path, project.pylock_of(name, venv) or path}:
            _refuse_to_replace(other)
        project.relock(name, [] if renewed is None else _pins(path, renewed))


def _write_builds(folder: Path, builds: build_hints.Entries) -> None:
    def versions(entries: build_hints.Entries) -> dict[str, str]:
        pins = ((key, pin) for key, entry in entries.items() for pin in entry.get("pins", ()))
        return {f"{name_in(pin)}, for {key.split()[0]},": pin.partition("==")[2].partition(" ")[0] for key, pin in pins}

    path, before = folder / build_hints.LOCK_NAME, build_hints.read_lock(folder)
    if builds or path.exists():
        files.write(path, build_hints.lock_text(builds))
        note(f"Wrote {path}, with the build requirements of what is built from source. Commit it.")
        if before and (changes := digests.differences(versions(before), versions(builds))):
            note("\n  ".join(["These changed:", *changes]))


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
