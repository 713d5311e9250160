"""`imgtool verify`: verifies an existing image or venv, here or through a launcher."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from imgprobe import arch, masking, recipes, stored_commands
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.harness import verification as probing
from imgprobe.harness.verification import Request
from imgprobe.probe_list import DEFAULT_TIMEOUT, NAMES
from imgprobe.report import identity
from imgprobe.report.destination import Reporting
from imgprobe.report.progress import Watcher
from imgprobe.system import devices
from imgtool import ci, store
from imgtool.commands import flags
from imgtool.config import config_file, waivers
from imgtool.config.schema import Config
from imgtool.console import note
from imgtool.launchers import bootstrap
from imgtool.plan.make import commands_json
from imgtool.project import declarations
from imgtool.store import history

_LAUNCHERS = ("docker", "srun", "apptainer", "kubernetes")


@dataclass(frozen=True)
class LaunchOptions:
    image: str | None
    user: str | None
    read_only: bool
    launcher: str | None
    launcher_arguments: tuple[str, ...]
    gpus: int | None
    runtime_class: str | None


def verify(
    image: Annotated[str | None, typer.Argument(help="Default: the image last built for the project.")] = None,
    venv: flags.Venvs = None,
    folder: flags.Folder = Path(),
    arch: flags.Arch = None,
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
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    request = Request(
        tuple(venv or ()),
        flags.joined(arch),
        tuple(probe or ()),
        require_gpu,
        timeout,
        recipes=tuple(recipe or ()),
        ranks=ranks,
        nodes=nodes,
    )
    arguments = tuple(launcher_arg or ())
    where = LaunchOptions(image, user, read_only, launcher and launcher.lower(), arguments, gpus, runtime_class)
    _refuse_conflicts(where, request, report or baseline)
    config, origin = config_file.find(folder)
    request = _completed(request, where, folder, config)

    if where.launcher == "kubernetes":
        from imgtool.launchers import clusters

        name, count = clusters.checked_name(image or ""), gpus or request.ranks or 1
        print(clusters.kubernetes_job(name, request, count, as_json, runtime_class), end="")
        return 0

    kept = report or store.new_report_folder(baseline)
    reporting = Reporting(kept, baseline)
    with reporting.watcher as watcher:
        if where.launcher in ("srun", "apptainer"):
            found = _on_cluster(where, request, watcher)
        elif request.venvs:
            found = probing.verify(request, None, devices.detect(), watcher)
        else:
            found = _in_image(where, folder, request, config, watcher)
    found = bootstrap.with_skips(found, request.probes)
    checked = _checked(where, folder, request, origin)
    found = [checked, *waivers.unmatched(found, config.waive), *waivers.apply(found, config.waive)]
    history.withdraw_if_failed(found)
    ci.publish("", found)
    status = reporting.conclude(found, as_json)
    if kept:
        note(f"The report and the logs are in {kept}")
    return status


def _checked(where: LaunchOptions, folder: Path, request: Request, origin: str | None) -> Finding:
    if request.venvs:
        return identity.checked_paths("venv", request.venvs, origin)
    if where.image:
        return identity.checked_image(where.image, origin)
    description = f"the image that was last built in {folder.resolve()}"
    return identity.checked("image", history.last_built(folder) or "", description, origin)


def _refuse_conflicts(where: LaunchOptions, request: Request, files: Path | None) -> None:
    launcher = where.launcher or "docker"
    if launcher not in _LAUNCHERS:
        raise BadInput(f"Unknown launcher {launcher!r}.", f"Give --launcher one of: {', '.join(_LAUNCHERS)}.")
    if request.venvs and (where.image is not None or where.user or where.read_only):
        raise BadInput("--venv verifies with no container.", "Leave out IMAGE, --user and --read-only.")
    given = {
        "--venv": (request.venvs and where.launcher, ("srun",)),
        "--user": (where.user, ("docker",)),
        "--read-only": (where.read_only, ("docker",)),
        "--launcher-arg": (where.launcher_arguments, ("srun", "apptainer")),
        "--gpus": (where.gpus, ("srun", "kubernetes")),
        "--nodes": (request.nodes > 1, ("srun",)),
        "--runtime-class": (where.runtime_class, ("kubernetes",)),
        "--report or --baseline": (files, ("docker", "srun", "apptainer")),
    }
    for flag, (value, suited) in given.items():
        if value and launcher not in suited:
            raise BadInput(f"{flag} does not apply to {launcher}.", f"Leave it out, or use {' or '.join(suited)}.")
    if launcher != "docker" and not request.venvs and not where.image:
        raise BadInput(f"{launcher} cannot use Docker's local images.", "Name an image in a registry.")


def _completed(request: Request, where: LaunchOptions, folder: Path, config: Config) -> Request:
    """Add what the config and the other flags imply."""
    targets = None if request.arch is None else str(arch.parse(request.arch))
    own = tuple(stored_commands.parse(commands_json(config)))
    systems = arch.systems(request.arch)
    request = replace(request, arch=targets, commands=own, folder=str(folder.resolve()))
    if request.venvs:
        request = replace(request, arch=targets or config.arch, venvs=tuple(map(os.path.abspath, request.venvs)))
        declared = replace(declarations.of_venvs(folder, config, request.venvs), systems=systems or config.systems)
    else:
        # Unless --arch names others, an image is verified for the GPUs that it records.
        declared = replace(declarations.of_config(config), systems=systems)
    request = replace(request, declarations=declared)
    if where.gpus or where.launcher == "kubernetes":
        request = replace(request, require_gpu=True, ranks=request.ranks or where.gpus)
    probing.validate(request)
    if names := [secret.env for secret in config.secrets.values() if secret.env]:
        os.environ[masking.EXTRA] = ",".join([*names, os.environ.get(masking.EXTRA, "")])
    return request


def _in_image(where: LaunchOptions, folder: Path, request: Request, config: Config, watcher: Watcher) -> list[Finding]:
    from imgtool import registry
    from imgtool.engine.daemon import connect
    from imgtool.launchers.in_docker import DockerLauncher, Sandbox
    from imgtool.plan import labels

    with connect() as daemon:
        name = history.image_or_last_built(where.image, folder)
        image = registry.find_or_pull(daemon, name, note)
        note(f"Verifying {name}.")
        request = replace(request, arch=request.arch or image.labels.get(labels.ARCH) or config.arch)
        found = DockerLauncher(daemon, image, Sandbox(where.user, where.read_only)).launch(request, watcher)
    history.add_findings(image.id, waivers.apply(found, config.waive))
    return found


def _on_cluster(where: LaunchOptions, request: Request, watcher: Watcher) -> list[Finding]:
    from imgtool.launchers import clusters
    from imgtool.publish import image_file

    image = where.image
    if image and not clusters.is_image_file(image):
        image = clusters.checked_name(image)
    note(f"Verifying {image or ', '.join(request.venvs)} with {where.launcher}.")
    if image and where.launcher == "apptainer":
        found = clusters.ApptainerLauncher(image, where.launcher_arguments).launch(request, watcher)
    else:
        found = clusters.SrunLauncher(image, where.gpus, where.launcher_arguments).launch(request, watcher)
    return [image_file.tied_if_unchanged(each, Path(where.image)) if where.image else each for each in found]
