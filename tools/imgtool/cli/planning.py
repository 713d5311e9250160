"""What `check`, `render` and `build` share: from flags to a project, and from a project to a build context."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from imgprobe import arch
from imgprobe.arch import ArchSet
from imgtool.config import config_file, platforms
from imgtool.config.platforms import Platform
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.plan.inputs import Resolved
from imgtool.plan.model import Plan
from imgtool.project import lookup
from imgtool.project.context import Item
from imgtool.project.lookup import Project


@dataclass(frozen=True)
class Flags:
    folder: Path
    settings: Mapping[str, object]
    """By config key."""
    ca_bundle: Path | None = None

    def config(self) -> tuple[Config, str | None]:
        config, origin = config_file.find(self.folder)
        return config_file.with_flags(config, self.settings), origin


def load(flags: Flags) -> tuple[Project, ArchSet]:
    config, origin = flags.config()
    return load_config(flags, config, origin)


def load_config(flags: Flags, config: Config, origin: str | None, prefix: str = "") -> tuple[Project, ArchSet]:
    wanted = arch.parse(config.arch)
    project = lookup.load(flags.folder, config, origin, flags.ca_bundle)
    note(f"{prefix}Using {project.choice}, for {wanted}.")
    if config.implied_platforms and platforms.ARM64 not in platforms_of(config):
        note(f"Systems with those GPUs have Arm CPUs, and this is not for {platforms.ARM64.docker}. See --platform.")
    return project, wanted


def platforms_of(config: Config, machine: str | None = None) -> tuple[Platform, ...]:
    """Those of the config, with the machine's own first if it is among them."""
    own = platforms.of_machine(machine or platform.machine())
    named = platforms.parse(",".join(config.platforms)) if config.platforms else config.implied_platforms or (own,)
    return tuple(sorted(named, key=lambda each: each != own))


def is_foreign(chosen: Platform) -> bool:
    return chosen != platforms.of_machine(platform.machine())


def context_of(
    project: Project, wanted: ArchSet, resolved: Resolved, cross: bool
) -> tuple[Plan, dict[str, Item], list[str]]:
    """The plan, the files of its context, and the local packages that have nothing to build from."""
    from imgtool.check import base_image
    from imgtool.plan.make import make_plan
    from imgtool.project import declarations, hints, source
    from imgtool.render import render

    files = source.ProjectFiles(project)
    plan = make_plan(project.config, wanted, hints.inputs(project, resolved, files), cross)
    waived = any(waiver.id == base_image.ID for waiver in project.config.waive)
    plan = replace(
        plan,
        declarations=declarations.of_project(project, resolved),
        base_torch=() if waived else declarations.venvs_that_need_base_torch(project, resolved),
    )
    return plan, {**render(plan, source.templates(project)), **files.files(plan)}, files.absent(plan)
