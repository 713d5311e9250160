"""The `check` command."""

from dataclasses import replace

from imgprobe import drivers
from imgprobe.findings import Finding
from imgtool.check import base_image
from imgtool.check import check as check_lock
from imgtool.cli import planning
from imgtool.config import waivers
from imgtool.console.conclusion import conclude
from imgtool.project import declarations
from imgtool.project.resolve import resolve


def check(flags: planning.Flags, driver: str | None, as_json: bool) -> int:
    version = None if driver is None else drivers.parse(driver)
    project, wanted = planning.load(flags)
    platforms = planning.platforms_of(project.config)
    found: list[Finding] = []
    for platform in platforms:
        resolved = resolve(project, platform)
        findings = check_lock(project.config, wanted.gpus, resolved, version)
        findings += base_image.judge(project.config, declarations.venvs_that_need_base_torch(project, resolved))
        found += [replace(f, message=f"On {platform.docker}: {f.message}") if platforms[1:] else f for f in findings]
    unmatched = waivers.unmatched(found, project.config.waive, lock_checked=True)
    return conclude([project.finding, *unmatched, *waivers.apply(found, project.config.waive)], as_json)
