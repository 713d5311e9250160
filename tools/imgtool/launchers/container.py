"""Verifies an image in a container, with a GPU if Docker can pass one in."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgprobe.report import identity
from imgprobe.report.progress import Lines, Watcher
from imgtool.engine import gpu_access
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import bootstrap, container_requests


@dataclass(frozen=True)
class Sandbox:
    user: str | None = None
    read_only: bool = False


# This is how clusters run images. Whatever imgtool builds must work like this.
STRICT = Sandbox("12345:12345", read_only=True)


@dataclass(frozen=True)
class DockerLauncher:
    daemon: Daemon
    image: Image
    sandbox: Sandbox

    def launch(self, request: Request, watcher: Watcher) -> list[Finding]:
        image = self.image
        request = replace(request, everywhere=True, image_config=asdict(container_requests.config_of(image)))
        found = _in_container(self.daemon, image, request, self.sandbox, watcher)
        return [identity.known(image.name, image.digests, image.machine), *found]


def verify_image(
    daemon: Daemon, image: Image, request: Request, sandbox: Sandbox, note: Callable[[str], None]
) -> list[Finding]:
    """Verifies an image as part of a larger command, which shows a line for each finding and keeps no logs."""
    return DockerLauncher(daemon, image, sandbox).launch(request, Lines(note))


def _in_container(daemon: Daemon, image: Image, request: Request, sandbox: Sandbox, watcher: Watcher) -> list[Finding]:
    # NCCL falls back on shared memory between GPUs. Only what is used is taken.
    host: dict[str, Any] = {"shm_size": "8g"}
    if sandbox.read_only:
        # Triton loads the launcher that it compiles, so the folder must allow that.
        host.update(read_only=True, tmpfs={"/tmp": "rw,exec,mode=1777"})

    visible = gpu_access.visible()
    refusals = []
    for gpu in () if visible == [] else daemon.gpu_requests(visible or ()):
        try:
            return container_requests.send(
                daemon, image, request, watcher, sandbox.user, {**host, "device_requests": [gpu]}
            )
        except container_requests.NotStarted as error:
            refusals.append(error.cause)
    withheld = _withheld_gpu(refusals[0]) if refusals else None
    if withheld and request.require_gpu:
        raise MachineLacks(withheld.message, withheld.remedy or "")
    try:
        found = container_requests.send(daemon, image, request, watcher, sandbox.user, host)
    except container_requests.NotStarted as error:
        if sandbox.user and "unable to find" in error.cause:
            raise BadInput(f"The image has no user {sandbox.user!r}.", "Give --user a number.") from error
        return [bootstrap.no_python(image.name, error.cause)]
    return [withheld, *found] if withheld else found


def _withheld_gpu(refusal: str) -> Finding | None:
    if not gpu_access.machine_has_driver():
        return None
    message = f"This machine has an NVIDIA driver, but Docker did not pass a GPU in. {refusal}"
    remedy = "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker."
    return Finding("check.gpu", "warn", None, "read", "engine", message, remedy)
