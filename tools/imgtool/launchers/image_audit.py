"""Audits an image: inside a read-only container if it has a Python that runs here, and otherwise from a copy."""

import contextlib
import tempfile
from collections.abc import Callable

from imgprobe.arch import ArchSet
from imgprobe.audit import run
from imgprobe.findings import Finding
from imgprobe.versions import Version, show
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import supplied


def audit_image(
    daemon: Daemon, image: Image, arch: ArchSet, driver: Version | None, note: Callable[[str], None]
) -> list[Finding]:
    arguments = [
        "audit",
        f"--arch={arch}",
        supplied.described(image),
        *([f"--driver={show(driver)}"] if driver else []),
    ]
    if daemon.runs_natively(image):
        with contextlib.suppress(supplied.NotStarted):
            found = supplied.run(daemon, image, arguments, note, user="0", host={"read_only": True})
            if found[0].probe == "audit":
                return found
    note("The image has no Python that runs here, so its files are copied out to be read.")
    with tempfile.TemporaryDirectory(prefix="imgtool-") as folder:
        daemon.unpack(image, folder)
        return run.audit_image(folder, supplied.config_of(image), arch.gpus, driver)
