"""From the options that choose and override a project, to that project and its targets."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from imgprobe import arch
from imgprobe.arch import ArchSet
from imgtool.config import config_file, matrix, platforms
from imgtool.config.platforms import Platform
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.project import lookup
from imgtool.project.lookup import Project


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
    project = lookup.load(options.folder, config, origin, options.ca_bundle)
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
    named = config.implied_platforms or (own,)
    if config.platforms:
        named = platforms.parse(",".join(config.platforms))
    return tuple(sorted(named, key=lambda each: each != own))


def is_foreign(chosen: Platform) -> bool:
    return chosen != platforms.of_machine(platform.machine())
