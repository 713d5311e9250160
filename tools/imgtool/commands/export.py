"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import Folder, ImageOrLast, Json, Verbose


def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="It ends in .sqsh or .sif.")],
    image: ImageOrLast = None,
    folder: Folder = Path(),
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Write an image as one file, for enroot, pyxis or Apptainer."""
    from imgtool.commands import image_export

    return image_export.export(image, folder, output, as_json)
