"""Audits or lists an image's files: in a read-only container if it has a Python that runs here, or else from a copy."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator

from imgprobe.arch import ArchSet
from imgprobe.audit import contents, run
from imgprobe.audit.contents import Contents
from imgprobe.findings import Finding
from imgprobe.harness.protocol import AnyRequest, AuditRequest, ContentsRequest
from imgprobe.report.progress import Lines
from imgprobe.versions import Version, show
from imgtool.engine import containers
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import in_docker


def audit_image(
    daemon: Daemon, image: Image, arch: ArchSet, driver: Version | None, note: Callable[[str], None]
) -> list[Finding]:
    config = in_docker.config_of(image)
    if found := from_container(daemon, image, AuditRequest(str(arch), config, show(driver) if driver else None), note):
        return found
    with copied_out(daemon, image, note) as folder:
        return run.audit_image(folder, config, arch.gpus, driver)


def from_container(daemon: Daemon, image: Image, request: AnyRequest, note: Callable[[str], None]) -> list[Finding]:
    """Return nothing if the image has no Python that runs here."""
    if daemon.runs_natively(image):
        with contextlib.suppress(in_docker.NotStarted):
            found = in_docker.send(daemon, image, request, Lines(note), user="0", host={"read_only": True})
            if found[0].probe == "audit":
                return found
    return []


@contextlib.contextmanager
def copied_out(daemon: Daemon, image: Image, note: Callable[[str], None]) -> Iterator[str]:
    note("The image has no Python that runs here, so its files are copied out to be read.")
    with tempfile.TemporaryDirectory(prefix="imgtool-") as folder:
        with daemon.exported(image) as chunks:
            containers.unpack(chunks, folder)
        yield folder


def read_contents(daemon: Daemon, image: Image, note: Callable[[str], None]) -> Contents:
    if found := from_container(daemon, image, ContentsRequest(), note):
        return Contents.of_json(found[0].evidence)
    with copied_out(daemon, image, note) as folder:
        return contents.read(folder)
