"""`imgtool run`: runs a user's command in the project's image or in a venv, on real or simulated GPUs."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.report import identity
from imgprobe.report.destination import Reporting
from imgprobe.report.progress import Watcher
from imgprobe.simulation import hardware, world
from imgprobe.simulation.execution import SimulationRequest, run_and_judge
from imgprobe.simulation.memory_use import gibibytes
from imgtool import registry
from imgtool.access import indexes
from imgtool.commands import flags
from imgtool.config import config_file
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image, connect
from imgtool.launchers import trials, user_container, working_tree
from imgtool.launchers.simulation_container import run_in_container
from imgtool.launchers.trials import Trial
from imgtool.launchers.user_container import ContainerSettings, Mount
from imgtool.store import history, image_inputs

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
        str | None,
        typer.Option(metavar="GPU", help="Simulate this GPU, such as b300, or each of h100,b200,b300 in turn."),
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
    world_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=world.MOST_RANKS, metavar="N", help="Simulate a job of N ranks by running a few of them."
        ),
    ] = None,
    rank: Annotated[
        list[int] | None, typer.Option(min=0, metavar="N", help="Run this rank of --world-size too. Repeatable.")
    ] = None,
    tried: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="NAME=A,B", help="Run with each value as $NAME and {NAME}, and say what fits."),
    ] = None,
    env: flags.Variables = None,
    env_file: flags.VariableFiles = None,
    volume: flags.Volumes = None,
    publish: flags.Ports = None,
    network: flags.ContainerNetwork = None,
    report: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the simulation's reports and memory snapshots here.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="REPORT", help="Say how the simulation differs from this report.")
    ] = None,
    folder: flags.Folder = Path(),
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    source = context.get_parameter_source("network")
    if (simulate or venv) and source and source.name == "ENVIRONMENT":
        # IMGTOOL_NETWORK is set for builds, and must not open a simulation to the network.
        network = None
    place = Place(image, venv, folder, variables_of(env_file, env), volume or (), network, publish or ())
    if publish and (simulate or venv):
        raise BadInput("--publish is for a container with real GPUs or none.", "Leave out -p, or use --network host.")
    if simulate is not None:
        words = context.meta["words"]
        job = SimulationRequest("", 1, words, None, steps, world_size, rank or (), wants_snapshots=report is not None)
        return run_simulated(
            trials.of(requests_of(simulate, gpus, job), tried or ()), place, Reporting(report, baseline)
        )
    given = {
        "report": report,
        "baseline": baseline,
        "steps": steps,
        "world-size": world_size,
        "rank": rank,
        "try": tried,
    }
    if flag := next((f"--{name}" for name, value in given.items() if value), None):
        raise BadInput(f"{flag} is for a simulation.", f"Add --simulate b300, or leave out {flag}.")
    return run_command(place, context.meta["words"], gpus)


@dataclass(frozen=True)
class Place:
    image: str | None
    venv: Path | None
    folder: Path
    variables: Mapping[str, str]
    volumes: Sequence[str] = ()
    network: str | None = None
    ports: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.venv and self.image is not None:
            cause = f"Both the image {self.image} and the venv {self.venv} were named."
            raise BadInput(cause, "Leave out one of them.")
        if self.venv and self.volumes:
            raise BadInput("--venv runs with no container, so nothing can be mounted.", "Leave out --volume.")
        if self.venv and self.network not in (None, "host"):
            raise BadInput("--venv runs with no container, on this machine's network.", "Leave out --network.")


def variables_of(files: Sequence[Path] | None, given: Sequence[str] | None) -> dict[str, str]:
    read = {name: value for path in files or () for name, value in user_container.read_variables(path).items()}
    return {**read, **user_container.parse_variables(given or ())}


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


def venv_environment(venv: Path, variables: Mapping[str, str]) -> dict[str, str]:
    venv = venv.absolute()
    if not (venv / "bin" / "python").exists():
        raise BadInput(f"{venv} is not a venv, since it has no bin/python.", "Give --venv a venv's folder.")
    path = os.pathsep.join([str(venv / "bin"), *os.get_exec_path()])
    return {**os.environ, "PATH": path, "VIRTUAL_ENV": str(venv), **variables}


@contextlib.contextmanager
def prepared(daemon: Daemon, place: Place) -> Iterator[tuple[Image, ContainerSettings]]:
    image, settings = container_for(daemon, place)
    with user_container.mountable(image, settings) as settings:
        yield image, settings


def container_for(daemon: Daemon, place: Place) -> tuple[Image, ContainerSettings]:
    defaults = config_file.find(place.folder)[0].run
    volumes = [user_container.parse_volume(each, place.folder, "The config's mount") for each in defaults.mounts]
    volumes += map(user_container.parse_volume, place.volumes)
    ports = list(dict.fromkeys(map(user_container.parse_port, [*defaults.ports, *place.ports])))
    image = registry.find_or_pull(daemon, _image_name(daemon, place), note)
    tree = _with_working_tree(daemon, image, place)
    venvs = [venv for volume in volumes for venv in working_tree.protected_venvs(volume, _VOLUME_DEPTH)]
    variables = {**tree.env, **defaults.env, **place.variables}
    settings = replace(tree, mounts=[*venvs, *tree.mounts, *volumes], env=variables, ports=ports)
    given = os.environ.get("IMGTOOL_CA_BUNDLE")
    return image, user_container.with_host_extras(
        settings, image, indexes.access(Path(given) if given else None).ca_bundle
    )


def _image_name(daemon: Daemon, place: Place) -> str:
    name = place.image
    if name is None and not history.last_built(place.folder):
        # Planning a build takes a while to import, and an image that was built here does not need it.
        from imgtool.build import published

        name = published.fetch(place.folder, daemon)
    return history.image_or_last_built(name, place.folder)


def _with_working_tree(daemon: Daemon, image: Image, place: Place) -> ContainerSettings:
    settings = ContainerSettings(user_container.callers_user(daemon), {}, [], place.network)
    inputs = image_inputs.of_image(place.folder, image.id)
    if inputs is None:
        from imgtool.build import published

        inputs = published.adopt(place.folder, daemon, image)
    if inputs is None:
        note(f"{image.title} was not built from the project in {place.folder.resolve()}, so that is not mounted.")
        return settings
    if changed := inputs.changed_files():
        note(f"{' and '.join(changed)} changed after this image was built. `imgtool build` brings it up to date.")
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    if not inputs.folders:
        tree = Mount(place.folder.resolve(), _WORKSPACE)
        return replace(settings, mounts=[tree, *working_tree.protected_venvs(tree)], env=env, workdir=_WORKSPACE)
    mounts, variables = working_tree.mounted(daemon, image, inputs, place.folder)
    return replace(settings, mounts=mounts, env={**env, **variables})


def requests_of(gpus: str, count: int | None, job: SimulationRequest) -> list[SimulationRequest]:
    """Return the job for each GPU that is named."""
    arch.parse(gpus)
    if not job.words:
        raise BadInput("There is no command to run.", "Put it after `--`, as in `-- python train.py`.")
    if job.ranks and not job.world_size:
        raise BadInput("--rank chooses among the ranks of --world-size.", "Add --world-size N, or leave out --rank.")
    if job.world_size and max(job.ranks, default=0) >= job.world_size:
        cause = f"A job of {job.world_size} ranks has no rank {max(job.ranks)}."
        raise BadInput(cause, f"Give --rank a number from 0 to {job.world_size - 1}.")
    if len({0, *job.ranks}) > world.MOST_RUNNING:
        raise BadInput(
            f"At most {world.MOST_RUNNING} ranks can run, and rank 0 always does.", "Name fewer with --rank."
        )
    requests = {}
    for word in arch.words(gpus):
        (first,) = arch.parse(word).gpus
        request = replace(job, arch=first.arch, system=arch.system_named(word))
        model = hardware.model_of(request.gpu)
        if request.system not in (None, first.names[0]) and model is hardware.model_of(first):
            memory = gibibytes(model.memory)
            note(f"{request.system} is simulated as the {model.name}, which has the same architecture and {memory}.")
        usual = world.gpus_of_a_node(request.gpu, job.words, job.world_size) if job.world_size else 1
        requests[request.gpu.names[0]] = replace(request, count=count or usual)
    return list(requests.values())


def run_simulated(every: Sequence[Trial], place: Place, reporting: Reporting) -> int:
    results: dict[Trial, list[Finding]] = {}
    with _simulator_in(place) as (checked, simulate):
        for trial in every:
            if len(every) > 1:
                note(f"Run {len(results) + 1} of {len(every)}: {trial.title}")
            results[trial] = simulate(trial.request, trials.Snapshots(reporting.watcher, trial, every))
            if stopped := trials.interruption(results[trial]):
                break
    if len(every) > 1:
        verdict = _conclude(reporting, [checked, *trials.findings(results)], trials.table(results))
        return stopped or verdict
    verdict = _conclude(reporting, [checked, *results[every[0]]])
    return next((int(status) for each in results[every[0]] if (status := each.details.exit_status)), verdict)


@contextlib.contextmanager
def _simulator_in(place: Place) -> Iterator[tuple[Finding, Callable[[SimulationRequest, Watcher], list[Finding]]]]:
    """Yield the finding that names the place, and what runs a request there."""
    if place.venv:
        environment = venv_environment(place.venv, place.variables)
        checked = identity.checked_paths("venv", [str(place.venv.absolute())], None)
        yield checked, lambda request, watcher: run_and_judge(request, environment, watcher)
        return
    with connect() as daemon, prepared(daemon, place) as (image, settings):
        yield identity.checked_image(image.name, None), functools.partial(run_in_container, daemon, image, settings)


def _conclude(reporting: Reporting, found: Sequence[Finding], table: str = "") -> int:
    try:
        # Standard output belongs to the user's command.
        with contextlib.redirect_stdout(sys.stderr):
            verdict = reporting.conclude(found, as_json=False)
            if table:
                print(f"\n{table}")
            return verdict
    except OSError:
        # The terminal has closed, and the report's files are still wanted.
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            return reporting.conclude(found, as_json=False)
