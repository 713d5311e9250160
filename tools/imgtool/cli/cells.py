"""From flags to the cells that a command works on, and from a cell to one checked image for each of its platforms."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from imgprobe import arch
from imgprobe.arch import ArchSet
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool.check import base_image, check
from imgtool.cli import planning
from imgtool.config import config_file, matrix, secrets, waivers
from imgtool.config.platforms import Platform
from imgtool.engine.bakefile import Options
from imgtool.image import references
from imgtool.plan.caches import Caches
from imgtool.plan.inputs import Resolved
from imgtool.plan.model import Plan
from imgtool.project import declarations
from imgtool.project.lookup import Project
from imgtool.project.resolve import resolve


@dataclass(frozen=True)
class Cell:
    name: str
    project: Project
    arch: ArchSet
    tag: str
    tag_was_chosen: bool
    platforms: tuple[Platform, ...]


@dataclass(frozen=True)
class Job:
    """A cell on one platform, which is one image."""

    cell: Cell
    resolved: Resolved
    checked: list[Finding]

    @property
    def platform(self) -> Platform:
        return self.resolved.target.platform

    @property
    def name(self) -> str:
        return self.cell.name + f"_{self.platform.name}" * (len(self.cell.platforms) > 1)

    def marked(self, found: Sequence[Finding]) -> list[Finding]:
        where = {"cell": self.cell.name, "platform": self.platform.docker}
        return [replace(each, evidence={**where, **each.evidence}) for each in found]

    def options(self, plan: Plan, network: str | None, caches: Caches) -> Options:
        project, config = self.cell.project, self.cell.project.config
        # A cell keeps its cache whether its platforms are built together or apart, and projects may share one place.
        key = f"{project.name}.{self.cell.name}.{self.platform.name}"
        return Options(
            config.compression,
            network,
            project.access.ca_bundle,
            project.access.netrc(plan.addresses),
            secrets.sources(project.folder, config),
            config.ssh,
            self.platform,
            cache_from=caches.sources(key),
            cache_to=caches.destinations(key),
        )


def plain(flags: planning.Flags) -> list[Cell]:
    """The config as it stands, whatever matrix it has."""
    config, origin = flags.config()
    if config.matrix and config.arch is None:
        raise BadInput("The config has a matrix, and no targets outside it.", "Choose with --only NAME, or --all.")
    return _loaded(flags, [matrix.single(config)], origin, None)


def of_matrix(flags: planning.Flags, only: Sequence[str]) -> list[Cell]:
    config, origin = config_file.find(flags.folder)
    settings = dict(flags.settings)
    pattern = settings.pop("tag", None)
    for key in matrix.varied(config.matrix) if config.matrix else ():
        # A variable is a machine's default, which an axis beats. A flag would give cells names that lie.
        if settings.pop(key, None) is not None and not is_from_variable(key, flags):
            raise BadInput(
                f"The matrix varies what {config_file.flag_of(key)} sets.", "Leave it out, and choose with --only."
            )
    made = matrix.cells(config_file.with_flags(config, settings))
    chosen = matrix.select(made, only) if only else made
    return _loaded(flags, chosen, origin, None if pattern is None else str(pattern))


def is_from_variable(key: str, flags: planning.Flags) -> bool:
    variable = os.environ.get("IMGTOOL" + config_file.flag_of(key)[1:].upper().replace("-", "_"))
    return variable is not None and arch.words(variable) == arch.words(str(flags.settings[key]))


def jobs(cells: Sequence[Cell]) -> list[Job]:
    made = []
    for cell in cells:
        config = cell.project.config
        for resolved in (resolve(cell.project, platform) for platform in cell.platforms):
            found = check(config, cell.arch.gpus, resolved)
            found += base_image.judge(config, declarations.venvs_that_need_base_torch(cell.project, resolved))
            made.append(Job(cell, resolved, waivers.apply(found, config.waive)))
    if name := matrix.repeated([job.name for job in made]):
        raise BadInput(f"{name} names both a cell, and one platform of another.", "Rename that cell.")
    return made


def reports(jobs: Sequence[Job], found: Mapping[str, Sequence[Finding]]) -> dict[str, list[Finding]]:
    """Return each job's whole report. Cells share the waivers, so the first report lists those that none matched."""
    everything = [finding for some in found.values() for finding in some]
    unmatched = waivers.unmatched(everything, jobs[0].cell.project.config.waive, lock_checked=True)
    made = {}
    for job in jobs:
        made[job.name] = job.marked([job.cell.project.finding, *unmatched, *found[job.name]])
        unmatched = []
    return made


def _loaded(
    flags: planning.Flags, chosen: Sequence[matrix.MatrixCell], origin: str | None, pattern: str | None
) -> list[Cell]:
    cells = []
    for cell in chosen:
        project, wanted = planning.load_config(flags, cell.config, origin, f"{cell.name}: " * (len(chosen) > 1))
        tag, platforms = matrix.tag(cell, project.name, pattern), planning.platforms_of(cell.config)
        cells.append(Cell(cell.name, project, wanted, tag, bool(pattern or cell.pattern), platforms))
    if shared := matrix.repeated([references.familiar(cell.tag) for cell in cells]):
        raise BadInput(f"Two cells would be tagged {shared}.", "Put {name} in the tag, as in team/train:{name}.")
    return cells
