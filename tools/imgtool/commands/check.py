"""The `check` command."""

from pathlib import Path

import typer

from imgtool.commands.options import (
    Arch,
    Base,
    CaBundle,
    Driver,
    Folder,
    Json,
    Mode,
    Platform,
    Stack,
    Verbose,
    project_options,
)


def check(
    context: typer.Context,
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    base: Base = None,
    driver: Driver = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Say from the lock alone what cannot work on the targets."""
    from imgtool.build import lock_check

    return lock_check.check(project_options(context, folder, ca_bundle), driver, as_json)
