"""`imgtool inspect`: describes an image that Docker has."""

import json
from pathlib import Path
from typing import Annotated

import typer

from imgprobe.arch import parse
from imgtool import inspection, registry
from imgtool.commands import flags
from imgtool.console import note
from imgtool.engine.daemon import connect
from imgtool.inspection import describe, presentation
from imgtool.store import history


def inspect(
    image: flags.ImageOrLast = None,
    folder: flags.Folder = Path(),
    arch: flags.Arch = None,
    everything: Annotated[bool, typer.Option("--all", help="List every package and layer.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    targets = parse(flags.joined(arch)) if arch else None
    with connect() as daemon:
        described = describe(daemon, registry.find_or_pull(daemon, history.image_or_last_built(image, folder), note))
    if as_json:
        print(json.dumps(described.as_json(), indent=2))
    else:
        gpus = inspection.targets(targets, described)
        print(presentation.plain(presentation.of_description(described, gpus, everything)))
    return 0
