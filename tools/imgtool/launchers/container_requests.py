"""Sends one request to imgtool's own copy of imgprobe, in a new Docker container of any image."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from imgprobe.audit.run import ImageConfig
from imgprobe.errors import ToolError
from imgprobe.findings import Finding
from imgprobe.harness.protocol import AnyRequest, EventReader
from imgprobe.report.progress import Watcher
from imgprobe.system import child
from imgtool import resources
from imgtool.engine.daemon import ContainerRefused, Daemon, Image
from imgtool.launchers import bootstrap

# This is a volume, so that it can be filled even where the root is read-only.
FOLDER = "/.imgtool"
# torchrun waits for ever if the host's name does not resolve, and the container has no network.
HOSTNAME = "localhost"


class NotStarted(ToolError):
    @classmethod
    def of(cls, image: Image, refusal: ContainerRefused) -> "NotStarted":
        cause = f"A container of {image.name} does not start: {refusal.explanation}"
        return cls(cause, "Check that the image has /bin/sh, and is for this machine's CPU.")


def code_to_run(module: str) -> str:
    """Returns Python code that runs a module of the imgprobe in `FOLDER`."""
    return f"import runpy, sys; sys.path.insert(0, '{FOLDER}'); runpy.run_module('{module}', run_name='__main__')"


def config_of(image: Image) -> ImageConfig:
    wanted = ("PATH", "LD_LIBRARY_PATH", "NCCL_NET_PLUGIN", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES")
    return ImageConfig(image.name, {name: image.env[name] for name in wanted if name in image.env}, image.entrypoint)


def send(
    daemon: Daemon,
    image: Image,
    request: AnyRequest,
    watcher: Watcher,
    user: str | None = None,
    host: Mapping[str, Any] | None = None,
    programs: Mapping[str, bytes] | None = None,
) -> list[Finding]:
    """`host` is the Docker SDK's host config, and `programs` are put in `FOLDER` beside imgprobe."""
    # Where NVIDIA's runtime is the default, it would obey the image's NVIDIA_VISIBLE_DEVICES and fail with no GPU.
    environment = {} if host and host.get("device_requests") else {"NVIDIA_VISIBLE_DEVICES": "void"}
    volumes = {FOLDER: {**resources.probe_sources(), **(programs or {})}}
    command = bootstrap.request_command(code_to_run(bootstrap.RESPONDER), request)
    events = EventReader(watcher)
    other_lines: deque[str] = deque(maxlen=50)

    def on_stderr(line: str) -> None:
        if not events.receive(line):
            other_lines.append(line)

    try:
        status, stdout = daemon.run(
            image, command, on_stderr, environment=environment, user=user, host=host, volumes=volumes, hostname=HOSTNAME
        )
    except ContainerRefused as error:
        raise NotStarted.of(image, error) from error
    found = bootstrap.findings_of(events, image.name, stdout)
    if found is None:
        last_words = child.telling_line("\n".join(other_lines))
        raise ToolError(
            f"imgprobe ended with status {status} and no report. {last_words}".strip(),
            "If the container was killed, give Docker more memory, and try again.",
        )
    return found
