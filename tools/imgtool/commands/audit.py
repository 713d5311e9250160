"""The `audit` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import Arch, Driver, Folder, Json, Verbose, joined


def audit(
    target: Annotated[str, typer.Argument(metavar="IMAGE|DIR|WHEEL|FILE")],
    folder: Folder = Path(),
    arch: Arch = None,
    driver: Driver = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Read an image, venv, wheel or library, and say whether it can work on the targets."""
    from imgtool.commands import target_audit

    return target_audit.audit(target, folder, joined(arch), driver, as_json)
