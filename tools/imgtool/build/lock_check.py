"""Judges a lock for each platform, for `check`, `matrix` and `build`."""

from collections.abc import Sequence

from imgprobe.arch import ArchSet
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.versions import Version
from imgtool.build import Build
from imgtool.check import base_image, pinning
from imgtool.check import check as check_lock
from imgtool.config import matrix, waivers
from imgtool.plan.inputs import Resolved
from imgtool.project import Project, declarations
from imgtool.project.cells import Cell
from imgtool.project.resolve import resolutions, resolve


def checked_builds(cells: Sequence[Cell]) -> list[Build]:
    """Start a record for each platform of each cell, with the findings about its lock."""
    builds = []
    for cell in cells:
        for platform in cell.platforms:
            resolved = resolve(cell.project, platform)
            found = judge(cell.project, cell.arch, resolved, None)
            builds.append(Build(cell, resolved, waivers.apply(found, cell.project.config.waive)))
    if name := matrix.repeated([build.name for build in builds]):
        raise BadInput(f"{name} names both a cell, and one platform of another.", "Rename that cell.")
    return builds


def judge(project: Project, wanted: ArchSet, resolved: Resolved, driver: Version | None) -> list[Finding]:
    found = check_lock(project.config, wanted.gpus, resolved, driver)
    found += base_image.judge(project.config, resolved, declarations.venvs_that_need_base_torch(project, resolved))
    for venv, each in zip(resolved.venvs, resolutions(project, resolved.target).values(), strict=False):
        found.append(pinning.judge(venv, resolved, each.origin, each.unpinned, each.from_base))
    return found
