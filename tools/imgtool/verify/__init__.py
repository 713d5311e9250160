"""Runs imgprobe in a container of an image, with a GPU if the engine can pass one in."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import docker
import docker.errors
from docker.types import DeviceRequest

from imgprobe import child, findings
from imgprobe.errors import BadInput, MachineLacks, ToolError
from imgprobe.findings import Finding
from imgprobe.verify import Request
from imgtool import resources
from imgtool.engine import containers
from imgtool.engine.client import Image
from imgtool.plan import labels

# This imgtool's probes go in a volume, so that any image gets them, even with a read-only root.
_SUPPLIED = "/.imgtool"
_NO_PYTHON = 127
_LAUNCH = f"""
for python in python3 python /opt/venv/bin/python /usr/bin/python3 \\
  /opt/*/bin/python /opt/*/*/bin/python /*/.venv/bin/python; do
  "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && exec "$python" -I -B -c "$@"
done
exit {_NO_PYTHON}
"""
_MAIN = f"import runpy, sys; sys.path.insert(0, '{_SUPPLIED}'); runpy.run_module('imgprobe', run_name='__main__')"


@dataclass(frozen=True)
class Sandbox:
    user: str | None = None
    read_only: bool = False


# How clusters run images. Whatever imgtool builds must work like this.
STRICT = Sandbox("12345:12345", read_only=True)


class _NotStarted(Exception):
    pass


def verify_image(
    api: docker.APIClient, image: Image, request: Request, sandbox: Sandbox, on_progress: Callable[[str], None]
) -> list[Finding]:
    arguments = [
        "verify",
        "--json",
        f"--timeout={request.timeout:.0f}",
        *(f"--probe={name}" for name in request.probes),
    ]
    if arch := request.arch or image.labels.get(labels.ARCH):
        arguments.append(f"--arch={arch}")
    if request.require_gpu:
        arguments.append("--require-gpu")

    refusals = []
    for gpu in _ways_to_pass_gpus(api):
        try:
            return _probe(api, image, arguments, sandbox, gpu, on_progress)
        except _NotStarted as error:
            refusals.append(str(error))
    withheld = _withheld_gpu(refusals[0])
    if withheld and request.require_gpu:
        raise MachineLacks(withheld.message, withheld.remedy or "")
    try:
        found = _probe(api, image, arguments, sandbox, None, on_progress)
    except _NotStarted as error:
        if sandbox.user and "unable to find" in str(error):
            raise BadInput(f"The image has no user {sandbox.user!r}.", "Give --user a number.") from error
        return [_no_python(image, f"A container of it does not start: {error}")]
    return [withheld, *found] if withheld else found


def _ways_to_pass_gpus(api: docker.APIClient) -> Iterator[DeviceRequest]:
    yield DeviceRequest(count=-1, capabilities=[["gpu"]])  # what `docker run --gpus all` asks for
    if api.info().get("CDISpecDirs"):
        yield DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=all"])


def _withheld_gpu(refusal: str) -> Finding | None:
    if not os.path.exists("/dev/nvidiactl"):
        return None
    message = f"This machine has an NVIDIA driver, but the engine did not pass a GPU in: {refusal}"
    remedy = "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker."
    return Finding("check.gpu", "warn", None, "read", "engine", message, remedy)


def _probe(
    api: docker.APIClient,
    image: Image,
    arguments: list[str],
    sandbox: Sandbox,
    gpu: DeviceRequest | None,
    on_progress: Callable[[str], None],
) -> list[Finding]:
    host: dict[str, Any] = {"shm_size": "1g", "device_requests": [gpu] if gpu else None}
    if sandbox.read_only:
        # Triton loads the launcher that it compiles, so the folder must allow that.
        host.update(read_only=True, tmpfs={"/tmp": "rw,exec,mode=1777"})
    # Where NVIDIA's runtime is the default, it would act on the image's own variable and fail with no GPU.
    environment = {} if gpu else {"NVIDIA_VISIBLE_DEVICES": "void"}
    command = ["/bin/sh", "-c", _LAUNCH, "sh", _MAIN, *arguments]
    said: deque[str] = deque(maxlen=50)

    def on_stderr(line: str) -> None:
        (on_progress if re.match(r"  (pass|warn|fail|skip)  ", line) else said.append)(line)

    try:
        with containers.temporary(
            api, image.id, command, host, user=sandbox.user, volumes=[_SUPPLIED], environment=environment
        ) as container:
            containers.put_files(api, container, _SUPPLIED, resources.probe_sources())
            status, stdout = containers.run(api, container, on_stderr)
    except docker.errors.APIError as error:
        raise _NotStarted(error.explanation) from error
    return _conclusion(image, status, stdout, "\n".join(said))


def _conclusion(image: Image, status: int, stdout: bytes, stderr: str) -> list[Finding]:
    if status == _NO_PYTHON:
        return [_no_python(image, "It has no Python of 3.10 or later that this user can run.")]
    told = re.search(r"^error: (.*)\n  (.*)\Z", stderr, re.MULTILINE)
    for kind in (BadInput, MachineLacks):
        if told and status == kind.status:
            raise kind(told[1], told[2])
    try:
        # An image's own start-up hooks may have printed first.
        return findings.from_json(stdout[stdout.find(b'{\n  "schema"') :])
    except ValueError:
        raise ToolError(
            f"The probes ended with status {status} and no report. {child.telling_line(stderr)}".strip(),
            "If the container was killed, give the engine more memory, and verify again.",
        ) from None


def _no_python(image: Image, message: str) -> Finding:
    remedy = "The probes need /bin/sh, and Python 3.10 or later on PATH."
    return Finding("imports.python", "fail", None, "read", image.name, message, remedy)
