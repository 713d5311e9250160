"""The `init` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe.errors import BadInput
from imgtool.commands.options import Arch, Folder, Stack, Verbose, project_options


def init(
    context: typer.Context,
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    # Not from IMGTOOL_BASE, which describes this machine, and would end up in a file that others share.
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="The base image (default: debian:13-slim).")] = None,
    dockerfile: Annotated[
        Path | None,
        typer.Option("-f", "--dockerfile", exists=True, dir_okay=False, metavar="FILE", help="The Dockerfile to read."),
    ] = None,
    no_dockerfile: Annotated[bool, typer.Option("--no-dockerfile", help="Read no Dockerfile.")] = False,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="The Dockerfile's stage to read.")] = None,
    build_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="The value of one of the Dockerfile's ARGs.")
    ] = None,
    verbose: Verbose = False,
) -> int:
    """Write an imgtool.toml, from the folder's project and Dockerfile or for a built-in stack."""
    from imgtool.commands import starter_config

    if wrong := [each for each in build_arg or () if "=" not in each]:
        raise BadInput(f"--build-arg {wrong[0]} has no value.", "Write it as NAME=VALUE.")
    if dockerfile and no_dockerfile:
        raise BadInput("--dockerfile and --no-dockerfile contradict each other.", "Leave one out.")
    values = dict(each.split("=", 1) for each in build_arg or ())
    old = starter_config.DockerfileOptions(dockerfile, no_dockerfile, target, values)
    return starter_config.init(project_options(context, folder), old)
