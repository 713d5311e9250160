"""The `render` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import (
    Arch,
    Base,
    CaBundle,
    Folder,
    Mode,
    Network,
    Platform,
    Stack,
    Verbose,
    project_options,
)


def render(
    context: typer.Context,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Where to write the context.")],
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
    verbose: Verbose = False,
) -> int:
    """Write a context that plain `docker buildx build` builds."""
    from imgtool.commands import context_export

    return context_export.render(project_options(context, folder, ca_bundle), output, network)
