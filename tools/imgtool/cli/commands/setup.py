"""The commands that look after a config or a machine."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.cli.options import (
    Arch,
    Folder,
    Stack,
    project_flags,
    run,
)


def init(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    # Not from IMGTOOL_BASE, which describes this machine, and would end up in a file that others share.
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="The base image (default: debian:13-slim).")] = None,
) -> None:
    """Write an imgtool.toml, from the folder's uv project or for a built-in stack."""
    from imgtool.cli import initialising

    run(lambda: initialising.init(project_flags(folder, stack=stack, arch=arch, base=base)))


def schema() -> None:
    """Print the config's JSON schema."""
    import json

    from imgtool.plan.config import Config

    print(json.dumps(Config.model_json_schema(), indent=2))
