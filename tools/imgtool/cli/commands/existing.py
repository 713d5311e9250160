"""The commands that work on an image or a venv that exists."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe.errors import BadInput
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgtool.cli.options import (
    Arch,
    CaBundle,
    Driver,
    Folder,
    Json,
    Mode,
    NoVerify,
    Tag,
    Timeout,
    Venvs,
    joined,
    project_flags,
    run,
)


def audit(
    target: Annotated[str, typer.Argument(metavar="IMAGE|DIR|WHEEL|FILE")],
    folder: Folder = Path(),
    arch: Arch = None,
    driver: Driver = None,
    as_json: Json = False,
) -> None:
    """Say by reading its files whether something can work on the targets."""
    from imgtool.cli import auditing

    run(lambda: auditing.audit(target, folder, joined(arch), driver, as_json))


def patch(
    image: Annotated[str | None, typer.Argument(help="An image to add one layer to. It needs --tag.")] = None,
    tag: Tag = None,
    venv: Venvs = None,
    folder: Folder = Path(),
    arch: Arch = None,
    ptxas: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --venv, the toolkit's assembler (default: look for one).")
    ] = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    no_verify: NoVerify = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Give each Triton of an image or a venv an assembler that knows the targets."""
    flags = project_flags(folder, ca_bundle, arch=arch, tag=tag, ptxas=ptxas_mode)

    def command() -> int:
        if venv and image is None:
            from imgtool.cli.patching import patch_venvs

            return patch_venvs(flags, venv, ptxas, as_json)
        if image is None or venv or ptxas:
            raise BadInput("Patch either an image or venvs.", "Give IMAGE --tag NAME, or --venv DIR [--ptxas FILE].")
        from imgtool.cli.patching_image import patch_image

        return patch_image(flags, image, not no_verify, timeout, as_json)

    run(command)
