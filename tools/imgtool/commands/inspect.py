"""`imgtool inspect`: describes an image that Docker has."""

import json
from pathlib import Path
from typing import Annotated

import typer

from imgtool import inspection, registry
from imgtool.commands import flags
from imgtool.console import note
from imgtool.engine.daemon import connect
from imgtool.inspection import describe, presentation, validate_targets
from imgtool.store import history


def inspect(
    image: flags.ImageOrLast = None,
    folder: flags.Folder = Path(),
    arch: flags.Arch = None,
    everything: Annotated[bool, typer.Option("--all", help="List every package and layer.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
    verbose: flags.Verbose = False,
) -> int:
    targets = flags.joined(arch)
    validate_targets(targets)
    with connect() as daemon:
        described = describe(daemon, registry.find_or_pull(daemon, history.image_or_last_built(image, folder), note))
    if as_json:
        print(json.dumps(described.as_json(), indent=2))
    else:
        gpus = inspection.targets(targets, described)
        print(presentation.plain(presentation.of_description(described, gpus, everything)))
    return 0
