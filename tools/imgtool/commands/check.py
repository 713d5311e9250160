"""`imgtool check`: judges the lock for each platform."""

from dataclasses import replace
from pathlib import Path

import typer

from imgprobe import drivers
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.versions import Version
from imgtool.check import base_image
from imgtool.check import check as check_lock
from imgtool.commands import flags
from imgtool.config import waivers
from imgtool.config.schema import Config
from imgtool.console import conclude
from imgtool.project import cells
from imgtool.project.resolve import resolve


def check(
    context: typer.Context,
    folder: flags.Folder = Path(),
    stack: flags.Stack = None,
    arch: flags.Arch = None,
    platform: flags.Platform = None,
    base: flags.Base = None,
    driver: flags.Driver = None,
    ptxas_mode: flags.Mode = None,
    ca_bundle: flags.CaBundle = None,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    version = None if driver is None else drivers.parse(driver)
    project, wanted = cells.load(flags.project_options(context, folder, ca_bundle))
    platforms = cells.platforms_of(project.config)
    found = project.left_to_do("fail")
    for each in platforms:
        for finding in check_lock(project.config, wanted.gpus, resolve(project, each), version):
            if len(platforms) > 1:
                finding = replace(finding, message=f"On {each.docker}: {finding.message}")
            found.append(finding)
    if version:
        found += _base_requirement(project.config, version)
    unmatched = waivers.unmatched(found, project.config.waive, lock_checked=True)
    return conclude([project.finding, *unmatched, *waivers.apply(found, project.config.waive)], as_json)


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
    return [base_image.judge_driver(config.base, requirement, driver)] if requirement else []
