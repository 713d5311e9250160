"""The `doctor` command."""

from typing import Annotated

import typer

from imgtool.commands.options import Json, Verbose


def doctor(
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Fail unless containers get a GPU.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Check this machine: Docker, buildx, uv, the disk, and GPU access from containers."""
    from imgtool.commands import machine_check

    return machine_check.doctor(require_gpu, as_json)
