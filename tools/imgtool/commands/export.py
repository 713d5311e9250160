"""`imgtool export`: writes an image of the engine or of a registry to one file."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from imgprobe.errors import MachineLacks
from imgprobe.report import identity
from imgtool.commands import flags
from imgtool.config import platforms, references
from imgtool.console import conclude, note
from imgtool.engine.daemon import connect
from imgtool.publish import image_file
from imgtool.publish.sources import InEngine, InRegistry, Source
from imgtool.registry import Registry
from imgtool.store import history


def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="It ends in .sqsh or .sif.")],
    image: flags.ImageOrLast = None,
    folder: flags.Folder = Path(),
    platform: Annotated[
        str | None,
        typer.Option(metavar="PLATFORM", help="Which image of a registry's index (default: this machine's)."),
    ] = None,
    ca_bundle: flags.CaBundle = None,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    image_file.require_writable(output)
    image = history.image_or_last_built(image, folder)
    with contextlib.ExitStack() as stack:
        source: Source | None = None
        if not references.named_registry(image):
            daemon = stack.enter_context(connect())
            source = InEngine(daemon, daemon.find_image(image))
        elif platform is None:
            with contextlib.suppress(MachineLacks):
                daemon = stack.enter_context(connect())
                source = InEngine(daemon, found) if (found := daemon.image(image)) else None
        if source is None:
            wanted = platforms.parse(platform)[0] if platform else platforms.of_machine(os.uname().machine)
            source = InRegistry(Registry(note, ca_bundle=ca_bundle), image, wanted, platform is not None)
        finding = image_file.export(source, output)
    return conclude([identity.checked_image(image), finding], as_json)
