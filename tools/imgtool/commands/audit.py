"""`imgtool audit`: audits an image, a folder, a wheel or a file."""

import os
from pathlib import Path
from typing import Annotated

import typer

from imgprobe import arch, drivers, findings
from imgprobe.arch import ArchSet
from imgprobe.audit.run import audit_paths
from imgprobe.findings import Finding
from imgprobe.report import identity
from imgprobe.versions import Version
from imgtool.commands import flags
from imgtool.config import config_file, platforms, waivers
from imgtool.config.schema import Config
from imgtool.console import conclude, note


def audit(
    target: Annotated[str, typer.Argument(metavar="IMAGE|DIR|WHEEL|FILE")],
    folder: flags.Folder = Path(),
    arch_list: flags.Arch = None,
    driver: flags.Driver = None,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    named = flags.joined(arch_list)
    version = None if driver is None else drivers.parse(driver)
    wanted = None if named is None else arch.parse(named)
    config, origin = config_file.find(folder)
    if os.path.lexists(target) or target.startswith(("/", ".", "~")) or target.endswith((".whl", ".so")):
        implied = config.implied_platforms if named is None else platforms.implied(named)
        cpus = [platform.machine for platform in implied]
        found = audit_paths([target], (wanted or arch.parse(config.arch)).gpus, version, cpus)
        checked = identity.checked_paths("files", [target], origin)
    else:
        found = _image(target, wanted, config, version)
        checked = identity.checked_image(target, origin)
    return conclude([checked, *waivers.unmatched(found, config.waive), *waivers.apply(found, config.waive)], as_json)


def _image(name: str, wanted: ArchSet | None, config: Config, driver: Version | None) -> list[Finding]:
    from imgtool.engine.daemon import connect
    from imgtool.launchers.image_reading import audit_image
    from imgtool.plan import labels
    from imgtool.store import history

    with connect() as daemon:
        image = daemon.find_image(name)
        targets = wanted or arch.parse(image.labels.get(labels.ARCH) or config.arch)
        found = audit_image(daemon, image, targets, driver, note)
    if not findings.ok(waivers.apply(found, config.waive)):
        history.withdraw_passes(image.id)
    return found
