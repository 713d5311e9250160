"""Runs a user's command on a simulated GPU, in an image or in a venv of this machine."""

import contextlib
import os
import sys
from pathlib import Path

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.report import identity
from imgprobe.report.destination import Reporting
from imgprobe.simulation import hardware, text
from imgprobe.simulation.execution import SimulationRequest, run_and_judge
from imgtool.commands import user_command
from imgtool.commands.user_command import Place
from imgtool.console import note
from imgtool.engine.daemon import connect
from imgtool.launchers.simulation_container import run_in_container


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


def run(request: SimulationRequest, place: Place, report: Path | None) -> int:
    reporting = Reporting(report, None)
    if place.venv:
        found = run_and_judge(request, user_command.venv_environment(place.venv, place.variables))
        found = [identity.checked_paths("venv", [str(place.venv.absolute())], None), *found]
    else:
        with connect() as daemon, user_command.prepared(daemon, place) as (image, settings):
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
