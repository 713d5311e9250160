"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import Arch, Folder, ImageOrLast, Verbose, joined


def inspect(
    image: ImageOrLast = None,
    folder: Folder = Path(),
    arch: Arch = None,
    everything: Annotated[bool, typer.Option("--all", help="List every package and layer.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
    verbose: Verbose = False,
) -> int:
    """Show an image's size by package and by layer, its GPU code, and its CUDA versions."""
    from imgtool.inspection import image_inspection

    return image_inspection.inspect(image, folder, joined(arch), everything, as_json)
