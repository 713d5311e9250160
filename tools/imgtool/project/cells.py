"""From a command's options to the cells that it works on, each with its project, targets and platforms."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgprobe import arch
from imgprobe.arch import ArchSet
from imgprobe.errors import BadInput
from imgtool.config import config_file, matrix, platforms, references
from imgtool.config.platforms import Platform
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.project import Project, load_project


@dataclass(frozen=True)
class ProjectOptions:
    folder: Path
    settings: Mapping[str, object]
    """These override the config, by its keys. One that was not given is None."""
    ca_bundle: Path | None = None
    from_environment: frozenset[str] = frozenset()
    """These keys of `settings` came from an environment variable, and not from a flag."""

    def config(self) -> tuple[Config, str | None]:
        config, origin = config_file.find(self.folder)
        return config_file.with_flags(config, self.settings), origin


def load(options: ProjectOptions) -> tuple[Project, ArchSet]:
    config, origin = options.config()
    return load_config(options, config, origin)


def load_config(
    options: ProjectOptions, config: Config, origin: str | None, prefix: str = ""
) -> tuple[Project, ArchSet]:
    wanted = arch.parse(config.arch)
    project = load_project(options.folder, config, origin, options.ca_bundle)
    note(f"{prefix}Using {project.choice}, for {wanted}.")
    if project.lock_doubt:
        note(f"{prefix}{project.lock_doubt}")
    if "base" in options.from_environment and config.base == options.settings["base"]:
        written, _ = config_file.find(options.folder)
        varied = written.matrix is not None and "base" in matrix.varied(written.matrix)
        if "base" in written.model_fields_set and written.base != config.base and not varied:
            note(f"{prefix}IMGTOOL_BASE replaces the config's base, {written.base}, with {config.base}.")
    if config.implied_platforms and platforms.ARM64 not in platforms_of(config):
        note(f"Systems with those GPUs have Arm CPUs, and this is not for {platforms.ARM64.docker}. See --platform.")
    return project, wanted


def platforms_of(config: Config, machine: str | None = None) -> tuple[Platform, ...]:
    """Return the config's platforms, with the machine's own first if it is among them."""
    own = platforms.of_machine(machine or platform.machine())
    named = config.implied_platforms or (platforms.AMD64 if config.names_a_gpu else own,)
    if config.platforms:
        named = platforms.parse(",".join(config.platforms))
    return tuple(sorted(named, key=lambda each: each != own))


def is_foreign(chosen: Platform) -> bool:
    return chosen != platforms.of_machine(platform.machine())


@dataclass(frozen=True)
class Cell:
    """One entry of the matrix with its project loaded: a tag, and an image for each of its platforms."""

    name: str
    project: Project
    arch: ArchSet
    tag: str
    tag_was_chosen: bool
    platforms: tuple[Platform, ...]


def plain(options: ProjectOptions) -> list[Cell]:
    """Return the config as one cell, ignoring any matrix."""
    config, origin = options.config()
    if config.matrix and config.arch is None:
        raise BadInput("The config has a matrix, and no targets outside it.", "Choose with --only NAME, or --all.")
    return _loaded(options, [matrix.single(config)], origin, None)


def of_matrix(options: ProjectOptions, only: Sequence[str]) -> list[Cell]:
    config, origin = config_file.find(options.folder)
    settings = dict(options.settings)
    pattern = settings.pop("tag", None)
    for key in matrix.varied(config.matrix) if config.matrix else ():
        # An environment variable is only a machine's default, but a flag would make the cells' names wrong.
        if settings.pop(key, None) is not None and key not in options.from_environment:
            raise BadInput(
                f"The matrix varies what {config_file.flag_of(key)} sets.",
                "Leave that flag out, and choose a cell with --only NAME.",
            )
    made = matrix.cells(config_file.with_flags(config, settings))
    chosen = matrix.select(made, only) if only else made
    return _loaded(options, chosen, origin, None if pattern is None else str(pattern))


def _loaded(
    options: ProjectOptions, chosen: Sequence[matrix.MatrixCell], origin: str | None, pattern: str | None
) -> list[Cell]:
    cells = []
    for cell in chosen:
        prefix = f"{cell.name}: " if len(chosen) > 1 else ""
        project, wanted = load_config(options, cell.config, origin, prefix)
        tag, chosen_platforms = matrix.tag(cell, project.name, pattern), platforms_of(cell.config)
        cells.append(Cell(cell.name, project, wanted, tag, bool(pattern or cell.pattern), chosen_platforms))
    if shared := matrix.repeated([references.familiar(cell.tag) for cell in cells]):
        raise BadInput(f"Two cells would be tagged {shared}.", "Put {name} in the tag, as in team/train:{name}.")
    return cells


def _names_its_platform(cell: Cell) -> bool:
    return bool(cell.project.config.platforms or cell.project.config.names_a_gpu)


def for_machine(cells: Sequence[Cell], machine: str) -> list[Cell]:
    """The default platform is that of the Docker daemon, which may run on another machine."""
    if platforms.of_machine(machine) == platforms.ARM64 and not all(map(_names_its_platform, cells)):
        note("Docker runs on Arm, so the image is for linux/arm64. For x86-64 nodes, give --platform linux/amd64.")
    return [replace(cell, platforms=platforms_of(cell.project.config, machine)) for cell in cells]
