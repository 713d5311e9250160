"""The `promote` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import CaBundle, Json, Verbose, joined


def promote(
    image: Annotated[str, typer.Argument(metavar="REPOSITORY@DIGEST")],
    tag: Annotated[list[str], typer.Option("--tag", "-t", metavar="NAME", help="The tag to move.")],
    report: Annotated[list[Path], typer.Option(metavar="FILE", help="What `verify --json` printed on a GPU.")],
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="The GPUs that it must have run on (default: all that it is built for)."),
    ] = None,
    accept_command: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Take this `gpu` command's pass as proof of a GPU run.")
    ] = None,
    ca_bundle: CaBundle = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Tag a published digest, if reports show that it passed on the required GPUs."""
    from imgtool.commands import promote_body

    return promote_body.promote(image, tag, report, joined(arch), as_json, accept_command or (), ca_bundle)
