"""The `lock` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import Base, CaBundle, Folder, Platform, Verbose, project_options


def lock(
    context: typer.Context,
    folder: Folder = Path(),
    platform: Platform = None,
    base: Base = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Choose every version again.")] = False,
    ca_bundle: CaBundle = None,
    verbose: Verbose = False,
) -> int:
    """Write a pylock.toml, for a project that has no uv.lock."""
    from imgtool.commands import lock_writing

    return lock_writing.lock(project_options(context, folder, ca_bundle), upgrade)
