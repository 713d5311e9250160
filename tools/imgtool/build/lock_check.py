"""Judges a lock for each platform, for `check`, `matrix` and `build`."""

from collections.abc import Sequence
from dataclasses import replace

from imgprobe import drivers
from imgprobe.arch import ArchSet
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.versions import Version
from imgtool.build.build_record import Build
from imgtool.check import base_image, driver_requirement, pinning
from imgtool.check import check as check_lock
from imgtool.config import matrix, waivers
from imgtool.config.schema import Config
from imgtool.console.conclusion import conclude
from imgtool.plan.inputs import Resolved
from imgtool.project import declarations, project_options
from imgtool.project.cells import Cell
from imgtool.project.lookup import Project
from imgtool.project.project_options import ProjectOptions
from imgtool.project.resolve import resolutions, resolve


def check(options: ProjectOptions, driver: str | None, as_json: bool) -> int:
    version = None if driver is None else drivers.parse(driver)
    project, wanted = project_options.load(options)
    platforms = project_options.platforms_of(project.config)
    found: list[Finding] = []
    for platform in platforms:
        for finding in _judge(project, wanted, resolve(project, platform), version):
            if len(platforms) > 1:
                finding = replace(finding, message=f"On {platform.docker}: {finding.message}")
            found.append(finding)
    if version:
        found += _base_requirement(project.config, version)
    unmatched = waivers.unmatched(found, project.config.waive, lock_checked=True)
    return conclude([project.finding, *unmatched, *waivers.apply(found, project.config.waive)], as_json)


def checked_builds(cells: Sequence[Cell]) -> list[Build]:
    """Start a record for each platform of each cell, with the findings about its lock."""
    builds = []
    for cell in cells:
        for platform in cell.platforms:
            resolved = resolve(cell.project, platform)
            found = _judge(cell.project, cell.arch, resolved, None)
            builds.append(Build(cell, resolved, waivers.apply(found, cell.project.config.waive)))
    if name := matrix.repeated([build.name for build in builds]):
        raise BadInput(f"{name} names both a cell, and one platform of another.", "Rename that cell.")
    return builds


def _base_requirement(config: Config, driver: Version) -> list[Finding]:
    if base_image.is_bare_system(config.base) or config.env.get("NVIDIA_DISABLE_REQUIRE"):
        return []
    from imgtool.engine.daemon import connect

    try:
        with connect() as daemon:
            env = {**daemon.find_image(config.base).env, **config.env}
    except (BadInput, MachineLacks):
        message = f"Docker does not have {config.base}, so its own demand for a driver was not read."
        return [Finding("check.driver", "skip", None, "read", config.base, message, "Pull it, and check again.")]
    requirement = env.get("NVIDIA_REQUIRE_CUDA", "").strip()
    return [driver_requirement.judge(config.base, requirement, driver)] if requirement else []


def _judge(project: Project, wanted: ArchSet, resolved: Resolved, driver: Version | None) -> list[Finding]:
    found = check_lock(project.config, wanted.gpus, resolved, driver)
    found += base_image.judge(project.config, resolved, declarations.venvs_that_need_base_torch(project, resolved))
    for venv, each in zip(resolved.venvs, resolutions(project, resolved.target).values(), strict=False):
        found.append(pinning.judge(venv, resolved, each.origin, each.unpinned, each.from_base))
    return found
