"""Runs a user's command on a simulated GPU in a Docker container, and passes its output on."""

import sys

from imgprobe.errors import ToolError
from imgprobe.findings import Finding
from imgprobe.harness.protocol import EventReader
from imgprobe.report.progress import Watcher
from imgprobe.simulation.execution import SimulationRequest
from imgtool import resources
from imgtool.engine.daemon import ContainerRefused, Daemon, Image
from imgtool.launchers import bootstrap, container_requests
from imgtool.launchers.user_container import SHARED_MEMORY, ContainerSettings


def run_in_container(
    daemon: Daemon, image: Image, settings: ContainerSettings, request: SimulationRequest
) -> list[Finding]:
    events = EventReader(Watcher())

    def on_stderr(line: str) -> None:
        if not events.receive(line):
            print(line, file=sys.stderr, flush=True)

    def on_stdout(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()

    mounts = [
        {"Type": "bind", "Source": str(each.source), "Target": each.target, "ReadOnly": each.read_only}
        for each in settings.mounts
    ]
    try:
        status, _ = daemon.run(
            image,
            bootstrap.request_command(container_requests.code_to_run(bootstrap.RESPONDER), request),
            on_stderr,
            environment={**settings.env, "NVIDIA_VISIBLE_DEVICES": "void"},
            user=settings.user,
            workdir=settings.workdir,
            host={"shm_size": SHARED_MEMORY, "mounts": mounts},
            volumes={container_requests.FOLDER: resources.probe_sources()},
            hostname=container_requests.HOSTNAME,
            on_stdout=on_stdout,
        )
    except ContainerRefused as error:
        raise container_requests.NotStarted.of(image, error) from error
    found = bootstrap.findings_of(events, image.name, b"")
    if found is None:
        raise ToolError(
            f"The simulation ended with status {status} and no report.",
            "If the container was killed, give Docker more memory, and try again.",
        )
    return found
