"""Lists an image's contents: inside a read-only container if it has a Python that runs here, or else from a copy."""

from collections.abc import Callable

from imgprobe.audit import contents
from imgprobe.audit.contents import Contents
from imgprobe.harness.protocol import ContentsRequest
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import image_audit


def read(daemon: Daemon, image: Image, note: Callable[[str], None]) -> Contents:
    if found := image_audit.from_container(daemon, image, ContentsRequest(), note):
        return Contents.of_json(found[0].evidence)
    with image_audit.copied_out(daemon, image, note) as folder:
        return contents.read(folder)
