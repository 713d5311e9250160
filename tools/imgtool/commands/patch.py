"""`imgtool patch`: patches venvs of this machine, or adds a layer to an image."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe import arch
from imgprobe.assembler.patch import patch as patch_tritons
from imgprobe.errors import BadInput
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgprobe.report import identity
from imgtool.commands import flags
from imgtool.config import waivers
from imgtool.console.conclusion import conclude
from imgtool.project.cells import ProjectOptions


def patch(
    context: typer.Context,
    image: Annotated[str | None, typer.Argument(help="An image to add one layer to. It needs --tag.")] = None,
    tag: flags.Tag = None,
    venv: flags.Venvs = None,
    folder: flags.Folder = Path(),
    arch: flags.Arch = None,
    ptxas: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --venv, the CUDA toolkit's ptxas (default: look for one).")
    ] = None,
    ptxas_mode: flags.Mode = None,
    ca_bundle: flags.CaBundle = None,
    no_verify: flags.NoVerify = False,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    project = flags.project_options(context, folder, ca_bundle)
    if venv and image is None:
        return patch_venvs(project, venv, ptxas, as_json)
    if image is None or venv or ptxas:
        raise BadInput("Patch either an image or venvs.", "Give IMAGE --tag NAME, or --venv DIR [--ptxas FILE].")
    from imgtool.build.patched_image import patch_image

    return patch_image(project, image, not no_verify, timeout, as_json)


def patch_venvs(options: ProjectOptions, folders: list[str], ptxas: str | None, as_json: bool) -> int:
    config, origin = options.config()
    found = patch_tritons(folders, arch.parse(config.arch).gpus, config.ptxas, ptxas)
    checked = identity.checked_paths("venv", folders, origin)
    return conclude([checked, *waivers.unmatched(found, config.waive), *waivers.apply(found, config.waive)], as_json)
