"""Exports an image that Docker already has."""

from pathlib import Path

from imgprobe.report import identity
from imgtool.console import note
from imgtool.console.conclusion import conclude
from imgtool.engine.daemon import connect
from imgtool.publish import image_file
from imgtool.registry import pull
from imgtool.store import history


def export(name: str | None, folder: Path, output: Path, as_json: bool) -> int:
    image_file.require_writable(output)
    name = history.image_or_last_built(name, folder)
    with connect() as daemon:
        finding = image_file.export(daemon, pull.find_or_pull(daemon, name, note), output)
    return conclude([identity.checked_image(name), finding], as_json)
