"""Runs a user's command on a simulated GPU, in an image or in a venv of this machine."""

import contextlib
import os
import sys
from pathlib import Path

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.report import identity
from imgprobe.report.destination import Reporting
from imgprobe.simulation import hardware, text
from imgprobe.simulation.execution import SimulationRequest, run_and_judge
from imgtool.console import note
from imgtool.project import history


def request_of(gpu: str, count: int, words: list[str]) -> SimulationRequest:
    first, *others = arch.parse(gpu).gpus
    if others:
        raise BadInput(f"--simulate {gpu} names several GPUs.", "Name one, such as b300.")
    if not words:
        raise BadInput("There is no command to run.", "Put it after `--`, as in `-- python train.py`.")
    request = SimulationRequest(first.arch, count, words, arch.system_named(arch.words(gpu)[0]))
    model = hardware.model_of(request.gpu)
    if request.system not in (None, first.names[0]) and model is hardware.model_of(first):
        memory = text.gibibytes(model.memory)
        note(f"{request.system} is simulated as the {model.name}, which has the same architecture and {memory}.")
    return request


def run(request: SimulationRequest, image: str | None, venv: Path | None, folder: Path, report: Path | None) -> int:
    if venv and image is not None:
        raise BadInput(f"Both the image {image} and the venv {venv} were named.", "Leave out one of them.")
    reporting = Reporting(report, None)
    found = _in_venv(request, venv.absolute()) if venv else _in_image(request, image, folder)
    # Standard output belongs to the user's command.
    with contextlib.redirect_stdout(sys.stderr):
        verdict = reporting.conclude(found, as_json=False)
    statuses = [int(status) for finding in found if (status := finding.details.exit_status) is not None]
    return statuses[0] if statuses else verdict


def _in_venv(request: SimulationRequest, venv: Path) -> list[Finding]:
    if not (venv / "bin" / "python").exists():
        raise BadInput(f"{venv} is not a venv, since it has no bin/python.", "Give --venv a venv's folder.")
    path = os.pathsep.join([str(venv / "bin"), *os.get_exec_path()])
    found = run_and_judge(request, {**os.environ, "PATH": path, "VIRTUAL_ENV": str(venv)})
    return [identity.checked_paths("venv", [str(venv)], None), *found]


def _in_image(request: SimulationRequest, name: str | None, folder: Path) -> list[Finding]:
    from imgtool.engine.daemon import connect
    from imgtool.image import pull
    from imgtool.launchers.simulation_container import run_in_container

    name = history.image_or_last_built(name, folder)
    with connect() as daemon:
        found = run_in_container(daemon, pull.find_or_pull(daemon, name, note), request)
    return [identity.checked_image(name, None), *found]
