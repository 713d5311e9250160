"""Runs a user's command on a simulated GPU in a Docker container, and passes its output on."""

import contextlib
import re
import signal
import sys
from collections.abc import Callable

from imgprobe.errors import ToolError
from imgprobe.findings import Finding
from imgprobe.harness.protocol import EventReader
from imgprobe.report.progress import Watcher
from imgprobe.simulation.execution import SimulationRequest
from imgtool import resources
from imgtool.engine import client, containers
from imgtool.engine.daemon import ContainerRefused, Daemon, Image
from imgtool.launchers import bootstrap, in_docker
from imgtool.launchers.user_container import SHARED_MEMORY, STACK_BYTES, ContainerSettings

_MARK = b"imgprobe-event "
_LONGEST_EVENT_LINE = 1024
_EVENT_LINE = re.compile(rb"%s[^\n]{0,%d}(\n|\Z)" % (_MARK, _LONGEST_EVENT_LINE))


class EventFilter:
    """Takes imgprobe's events out of a stream, and passes the rest on without waiting for the end of a line."""

    def __init__(self, events: EventReader, write: Callable[[bytes], object]) -> None:
        self._events, self._write = events, write
        self._held = b""

    def feed(self, data: bytes) -> None:
        data, start = self._held + data, 0
        end = len(data) - max(size for size in range(len(_MARK)) if data.endswith(_MARK[:size]))
        for line in _EVENT_LINE.finditer(data):
            if not line[1]:
                end = line.start()
            elif self._events.receive(line[0].decode(errors="replace")):
                self._write(data[start : line.start()])
                start = line.end()
        self._write(data[start:end])
        self._held = data[end:]

    def close(self) -> None:
        self._write(self._held)


def run_in_container(
    daemon: Daemon, image: Image, settings: ContainerSettings, request: SimulationRequest, watcher: Watcher
) -> list[Finding]:
    """A first signal asks imgprobe to stop the command and to report. A second removes the container."""
    events = EventReader(watcher)
    stderr = EventFilter(events, _to_stderr)
    signals: list[int] = []

    def on_signal(number: int) -> None:
        if signals:
            raise KeyboardInterrupt
        signals.append(number)
        container.send(number)

    def on_stdout(data: bytes) -> None:
        try:
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
        except OSError:
            # The signal may have ended the reader too, and the report is still wanted.
            if not signals:
                raise

    host = {
        "init": client.current().has_init(),
        "security_opt": list(client.current().security_options),
        "shm_size": SHARED_MEMORY,
        "ulimits": [{"Name": "stack", "Soft": STACK_BYTES, "Hard": STACK_BYTES}],
        "mounts": [mount.for_api() for mount in settings.mounts],
        "network_mode": settings.network or "none",
    }
    try:
        with daemon.container(
            image,
            bootstrap.request_command(in_docker.code_to_run(bootstrap.RESPONDER), request),
            environment=settings.env,
            user=settings.user,
            workdir=settings.workdir,
            host=host,
            volumes={in_docker.FOLDER: resources.probe_sources()},
            hostname=settings.hostname,
            name=settings.name,
        ) as container:
            container.start()
            with containers.handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), on_signal):
                status = container.follow(on_stdout, stderr.feed)
    except ContainerRefused as error:
        remedy = "Check --network and --volume, and that the image has /bin/sh and is for this machine's CPU."
        raise ToolError(in_docker.NotStarted.of(image, error).cause, remedy) from error
    stderr.close()
    found = bootstrap.findings_of(events, image.name, b"")
    if found is None and signals:
        raise KeyboardInterrupt
    if found is None:
        raise ToolError(
            f"The simulation ended with status {status} and no report.",
            "If the container was killed, give Docker more memory, and try again.",
        )
    return found


def _to_stderr(data: bytes) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.buffer.write(data)
        sys.stderr.flush()
