"""The options of `verify`."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe.probes import DEFAULT_TIMEOUT, NAMES
from imgtool.cli.options import (
    Arch,
    Folder,
    Json,
    Timeout,
    Venvs,
    joined,
    run,
)


def verify(
    image: Annotated[str | None, typer.Argument(help="Default: the image last built for the project.")] = None,
    venv: Venvs = None,
    folder: Folder = Path(),
    arch: Arch = None,
    probe: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Only these: {', '.join(NAMES)}.")] = None,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Exit 3 unless a target GPU is present.")] = False,
    user: Annotated[str | None, typer.Option(metavar="UID[:GID]", help="Run the container as this user.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Give it a read-only root, and a /tmp.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Prove an image or a venv for each target, on its GPU if one is here."""
    from imgprobe.verify import Request
    from imgtool.cli import verifying

    request = Request(tuple(venv or ()), joined(arch), tuple(probe or ()), require_gpu, timeout)
    run(lambda: verifying.verify(image, folder, request, user, read_only, as_json))
