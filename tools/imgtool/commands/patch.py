"""The `patch` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe.errors import BadInput
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgtool.commands.options import (
    Arch,
    CaBundle,
    Folder,
    Json,
    Mode,
    NoVerify,
    Tag,
    Timeout,
    Venvs,
    Verbose,
    project_options,
)


def patch(
    context: typer.Context,
    image: Annotated[str | None, typer.Argument(help="An image to add one layer to. It needs --tag.")] = None,
    tag: Tag = None,
    venv: Venvs = None,
    folder: Folder = Path(),
    arch: Arch = None,
    ptxas: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --venv, the CUDA toolkit's ptxas (default: look for one).")
    ] = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    no_verify: NoVerify = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Give each Triton of an image or a venv a ptxas that supports the targets."""
    project = project_options(context, folder, ca_bundle)
    if venv and image is None:
        from imgtool.commands.venv_patch import patch_venvs

        return patch_venvs(project, venv, ptxas, as_json)
    if image is None or venv or ptxas:
        raise BadInput("Patch either an image or venvs.", "Give IMAGE --tag NAME, or --venv DIR [--ptxas FILE].")
    from imgtool.build.patched_image import patch_image

    return patch_image(project, image, not no_verify, timeout, as_json)
