"""The `init` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.cli.options import (
    Arch,
    Folder,
    Stack,
    Verbose,
    project_options,
)


def init(
    context: typer.Context,
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    # Not from IMGTOOL_BASE, which describes this machine, and would end up in a file that others share.
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="The base image (default: debian:13-slim).")] = None,
    verbose: Verbose = False,
) -> int:
    """Write an imgtool.toml, from the folder's uv project or for a built-in stack."""
    from imgtool.pipeline import starter_config

    return starter_config.init(project_options(context, folder))
