"""`imgtool run`: runs a user's command in the project's image or in a venv, on real or simulated GPUs."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.report import identity
from imgprobe.report.destination import Reporting
from imgprobe.simulation import hardware, text
from imgprobe.simulation.execution import SimulationRequest, run_and_judge
from imgtool import registry
from imgtool.commands import flags
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image, connect
from imgtool.launchers import user_container, working_tree
from imgtool.launchers.simulation_container import run_in_container
from imgtool.launchers.user_container import ContainerSettings, Mount
from imgtool.store import history, image_inputs

SHELL = ("/bin/sh", "-c", "if command -v bash >/dev/null; then exec bash; fi; exec sh")
# The working tree is mounted here if the image has no copy of it, as that of a built-in stack has not.
_WORKSPACE = "/workspace"
# A volume may be a large data set, so it is searched for venvs only this far down.
_VOLUME_DEPTH = 2


class Parser(TyperCommand):
    """Keeps what follows `--` apart, since the parser would take its first word for the optional IMAGE."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["words"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def run(
    context: typer.Context,
    image: flags.ImageOrLast = None,
    simulate: Annotated[
        str | None, typer.Option(metavar="GPU", help="Simulate this GPU, such as h100, b200 or b300.")
    ] = None,
    venv: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run in this venv of this machine, with no container.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many GPUs (default: all, or one simulated).")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="End a simulated run, with a pass, after N optimizer steps.")
    ] = None,
    env: flags.Variables = None,
    volume: flags.Volumes = None,
    network: flags.ContainerNetwork = None,
    report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the simulation's JSON, JUnit XML and Markdown here.")
    ] = None,
    folder: flags.Folder = Path(),
    verbose: flags.Verbose = False,
) -> int:
    source = context.get_parameter_source("network")
    if (simulate or venv) and source and source.name == "ENVIRONMENT":
        # IMGTOOL_NETWORK is set for builds, and must not open a simulation to the network.
        network = None
    place = Place(image, venv, folder, env or (), volume or (), network)
    if simulate is not None:
        request = request_of(simulate, gpus or 1, context.meta["words"], steps)
        return run_simulated(request, place, report)
    if flag := "--report" if report else "--steps" if steps else None:
        raise BadInput(f"{flag} is for a simulation.", f"Add --simulate b300, or leave out {flag}.")
    return run_command(place, context.meta["words"], gpus)


@dataclass(frozen=True)
class Place:
    image: str | None
    venv: Path | None
    folder: Path
    variables: Sequence[str] = ()
    volumes: Sequence[str] = ()
    network: str | None = None

    def __post_init__(self) -> None:
        if self.venv and self.image is not None:
            cause = f"Both the image {self.image} and the venv {self.venv} were named."
            raise BadInput(cause, "Leave out one of them.")
        if self.venv and self.volumes:
            raise BadInput("--venv runs with no container, so nothing can be mounted.", "Leave out --volume.")
        if self.venv and self.network not in (None, "host"):
            raise BadInput("--venv runs with no container, on this machine's network.", "Leave out --network.")


def run_command(place: Place, words: Sequence[str], gpus: int | None = None) -> int:
    """Return the command's exit status. In a venv, the command replaces this process."""
    if place.venv:
        if not words or gpus:
            raise BadInput("--venv needs a command, and takes no --gpus.", "Write `--venv DIR -- python train.py`.")
        # Python ignores this signal, and the command would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            os.execvpe(words[0], list(words), venv_environment(place.venv, place.variables))
        except OSError as error:
            raise BadInput(f"{words[0]} cannot be run: {error.strerror}.", "Check the command after `--`.") from None
    with connect() as daemon:
        gpu_flags = user_container.gpu_flags(daemon, gpus, note)
        with prepared(daemon, place) as (image, settings):
            return user_container.run(daemon, image, settings, gpu_flags, words)


def venv_environment(venv: Path, variables: Sequence[str]) -> dict[str, str]:
    venv = venv.absolute()
    if not (venv / "bin" / "python").exists():
        raise BadInput(f"{venv} is not a venv, since it has no bin/python.", "Give --venv a venv's folder.")
    path = os.pathsep.join([str(venv / "bin"), *os.get_exec_path()])
    return {**os.environ, "PATH": path, "VIRTUAL_ENV": str(venv), **user_container.parse_variables(variables)}


@contextlib.contextmanager
def prepared(daemon: Daemon, place: Place) -> Iterator[tuple[Image, ContainerSettings]]:
    variables = user_container.parse_variables(place.variables)
    volumes = [user_container.parse_volume(each) for each in place.volumes]
    image = registry.find_or_pull(daemon, history.image_or_last_built(place.image, place.folder), note)
    tree = _with_working_tree(daemon, image, place)
    venvs = [venv for volume in volumes for venv in working_tree.protected_venvs(volume, _VOLUME_DEPTH)]
    settings = replace(tree, mounts=[*venvs, *tree.mounts, *volumes], env={**tree.env, **variables})
    with user_container.mountable(image, settings) as settings:
        yield image, settings


def _with_working_tree(daemon: Daemon, image: Image, place: Place) -> ContainerSettings:
    settings = ContainerSettings(user_container.callers_user(daemon), {}, [], place.network)
    inputs = image_inputs.of_image(place.folder, image.id)
    if inputs is None:
        note(f"{image.title} was not built from {place.folder.resolve()} on this machine, so that is not mounted.")
        return settings
    if changed := inputs.changed_files():
        note(f"{' and '.join(changed)} changed after this image was built. `imgtool build` brings it up to date.")
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    if not inputs.folders:
        tree = Mount(place.folder.resolve(), _WORKSPACE)
        return replace(settings, mounts=[tree, *working_tree.protected_venvs(tree)], env=env, workdir=_WORKSPACE)
    mounts, variables = working_tree.mounted(daemon, image, inputs, place.folder)
    return replace(settings, mounts=mounts, env={**env, **variables})


def request_of(gpu: str, count: int, words: list[str], steps: int | None = None) -> SimulationRequest:
    first, *others = arch.parse(gpu).gpus
    if others:
        raise BadInput(f"--simulate {gpu} names several GPUs.", "Name one, such as b300.")
    if not words:
        raise BadInput("There is no command to run.", "Put it after `--`, as in `-- python train.py`.")
    request = SimulationRequest(first.arch, count, words, arch.system_named(arch.words(gpu)[0]), steps)
    model = hardware.model_of(request.gpu)
    if request.system not in (None, first.names[0]) and model is hardware.model_of(first):
        memory = text.gibibytes(model.memory)
        note(f"{request.system} is simulated as the {model.name}, which has the same architecture and {memory}.")
    return request


def run_simulated(request: SimulationRequest, place: Place, report: Path | None) -> int:
    reporting = Reporting(report, None)
    if place.venv:
        found = run_and_judge(request, venv_environment(place.venv, place.variables))
        found = [identity.checked_paths("venv", [str(place.venv.absolute())], None), *found]
    else:
        with connect() as daemon, prepared(daemon, place) as (image, settings):
            found = [identity.checked_image(image.name, None), *run_in_container(daemon, image, settings, request)]
    try:
        # Standard output belongs to the user's command.
        with contextlib.redirect_stdout(sys.stderr):
            verdict = reporting.conclude(found, as_json=False)
    except OSError:
        # The terminal has closed, and the report's files are still wanted.
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            verdict = reporting.conclude(found, as_json=False)
    statuses = [int(status) for finding in found if (status := finding.details.exit_status) is not None]
    return next(filter(None, statuses), verdict)
