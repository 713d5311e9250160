"""`imgtool diff`: compares two images that Docker has."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from imgprobe.arch import parse
from imgprobe.errors import BadInput
from imgtool import console, inspection, registry
from imgtool.commands import flags
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image, connect
from imgtool.inspection import describe, presentation
from imgtool.store import history


def diff(
    old_name: Annotated[str, typer.Argument(metavar="OLD", help="The earlier image.")],
    new_name: Annotated[str, typer.Argument(metavar="NEW", help="The later image.")],
    arch: flags.Arch = None,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    targets = parse(flags.joined(arch)) if arch else None
    if as_markdown and as_json:
        raise BadInput("--markdown and --json cannot be used together.", "Give one of them.")
    with connect() as daemon:
        images = [registry.find_or_pull(daemon, name, note) for name in (old_name, new_name)]
        old, new = (describe(daemon, image) for image in images)
        found = inspection.compare(old, new, inspection.targets(targets, old, new), _to_pull(daemon, *images))
    if as_json:
        print(json.dumps({"schema": inspection.SCHEMA, **asdict(found)}, indent=2))
    else:
        show = presentation.markdown if as_markdown else presentation.plain
        print(show(presentation.of_comparison(found)))
    return 0


def _to_pull(daemon: Daemon, old: Image, new: Image) -> list[int]:
    """Return the size of each layer that only the new image has."""
    if set(new.layer_ids) <= set(old.layer_ids):
        return []

    def measure() -> object:
        note(f"Measuring the layers of {new.title}.")
        with console.heartbeat(), console.doing("reading it from Docker."):
            return daemon.stored_sizes(new)

    sizes = dict(zip(new.layer_ids, history.remembered(new.id, "stored-sizes", measure), strict=True))
    return [size for layer, size in sizes.items() if layer not in old.layer_ids]
