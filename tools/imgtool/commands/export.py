"""`imgtool export`: writes an image that Docker already has to one file."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe.report import identity
from imgtool import registry
from imgtool.commands import flags
from imgtool.console import note
from imgtool.console.conclusion import conclude
from imgtool.engine.daemon import connect
from imgtool.publish import image_file
from imgtool.store import history


def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="It ends in .sqsh or .sif.")],
    image: flags.ImageOrLast = None,
    folder: flags.Folder = Path(),
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> int:
    image_file.require_writable(output)
    image = history.image_or_last_built(image, folder)
    with connect() as daemon:
        finding = image_file.export(daemon, registry.find_or_pull(daemon, image, note), output)
    return conclude([identity.checked_image(image), finding], as_json)
