"""The `wheels` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import (
    Arch,
    Base,
    CaBundle,
    Folder,
    Json,
    Network,
    Platform,
    Stack,
    Verbose,
    project_options,
)


def wheels(
    context: typer.Context,
    output: Annotated[
        Path, typer.Option("-o", "--output", file_okay=False, metavar="DIR", help="Where to write the wheels.")
    ],
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    base: Base = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Write the packages that are built from source as wheels, for uv or for `build --wheels`."""
    from imgtool.commands import wheel_export

    return wheel_export.export(project_options(context, folder, ca_bundle), output, network, as_json)
