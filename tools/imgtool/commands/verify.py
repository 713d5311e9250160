"""The `verify` command."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe import recipes
from imgprobe.probe_list import DEFAULT_TIMEOUT, NAMES
from imgtool.commands.options import Arch, Folder, Json, Timeout, Venvs, Verbose, joined


def verify(
    image: Annotated[str | None, typer.Argument(help="Default: the image last built for the project.")] = None,
    venv: Venvs = None,
    folder: Folder = Path(),
    arch: Arch = None,
    probe: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Run only these probes: {', '.join(NAMES)}.")
    ] = None,
    recipe: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"{', '.join(recipes.NAMES)} or all (default: dense).")
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(metavar="N", help="GPUs to use together (default: all), or CPU ranks with no GPU.")
    ] = None,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Exit 3 unless a target GPU is present.")] = False,
    user: Annotated[str | None, typer.Option(metavar="UID[:GID]", help="Run the container as this user.")] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Give the container a read-only root, and a /tmp.")
    ] = False,
    launcher: Annotated[
        str | None,
        typer.Option(
            metavar="<docker|srun|apptainer|kubernetes>",
            help="What starts the probes (default: docker). kubernetes prints a Job.",
        ),
    ] = None,
    launcher_arg: Annotated[
        list[str] | None, typer.Option(metavar="ARG", help="For srun or apptainer: --launcher-arg=--partition=gpu.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=16, metavar="N", help="Ask Slurm or Kubernetes for this many GPUs."),
    ] = None,
    nodes: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="With srun, also all-reduce and train across N nodes.")
    ] = 1,
    runtime_class: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Kubernetes Job's runtimeClassName, such as nvidia.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write JSON, JUnit XML, Markdown and the logs here.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="REPORT", help="Say what has changed since this report.")
    ] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Test an image or a venv for each target, on its GPU if one is here."""
    from imgprobe.harness.verification import Request
    from imgtool.commands import verify_body

    request = Request(
        tuple(venv or ()),
        joined(arch),
        tuple(probe or ()),
        require_gpu,
        timeout,
        recipes=tuple(recipe or ()),
        ranks=ranks,
        nodes=nodes,
    )
    arguments = tuple(launcher_arg or ())
    where = verify_body.LaunchOptions(
        image, user, read_only, launcher and launcher.lower(), arguments, gpus, runtime_class
    )
    return verify_body.verify(where, folder, request, report, baseline, as_json)
