"""Judges a lock for each platform, for `check`, `matrix` and `build`."""

from collections.abc import Sequence

from imgprobe.errors import BadInput
from imgtool.build import Build
from imgtool.check import check
from imgtool.config import matrix, waivers
from imgtool.project.cells import Cell
from imgtool.project.resolve import resolve


def checked_builds(cells: Sequence[Cell]) -> list[Build]:
    """Start a record for each platform of each cell, with the findings about its lock."""
    builds = []
    for cell in cells:
        for platform in cell.platforms:
            resolved = resolve(cell.project, platform)
            found = check(cell.project.config, cell.arch.gpus, resolved)
            builds.append(Build(cell, resolved, waivers.apply(found, cell.project.config.waive)))
    if name := matrix.repeated([build.name for build in builds]):
        raise BadInput(f"{name} names both a cell, and one platform of another.", "Rename that cell.")
    return builds
