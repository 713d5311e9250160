"""Verifies an image in a container, with a GPU if Docker can pass one in."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgprobe.report import identity
from imgprobe.report.progress import Lines, Watcher
from imgtool.engine import gpu_access
from imgtool.engine.daemon import ContainerRefused, Daemon, Image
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
    may_leave_out_gpu: bool = False
    """If Docker withholds this machine's GPU, the probes run without it, and a warning says so."""

    def launch(self, request: Request, watcher: Watcher) -> list[Finding]:
        image = self.image
        request = replace(request, everywhere=True, image_config=asdict(container_requests.config_of(image)))
        found = self._in_container(request, watcher)
        return [identity.known(image.name, image.digests, image.machine), *found]

    def _in_container(self, request: Request, watcher: Watcher) -> list[Finding]:
        # NCCL falls back on shared memory between GPUs. Only what is used is taken.
        host: dict[str, Any] = {"shm_size": "8g"}
        if self.sandbox.read_only:
            # Triton loads the launcher that it compiles, so the folder must allow that.
            host.update(read_only=True, tmpfs={"/tmp": "rw,exec,mode=1777"})
        daemon, image, user = self.daemon, self.image, self.sandbox.user

        visible = gpu_access.visible()
        refusals = []
        for gpu in () if visible == [] else daemon.gpu_requests(visible or ()):
            try:
                found = container_requests.send(
                    daemon, image, request, watcher, user, {**host, "device_requests": [gpu]}
                )
            except container_requests.NotStarted as error:
                refusals.append(error.cause)
                continue
            # Docker may accept the request, and still give nothing that works.
            absent = [each.message for each in found if each.id == "node.gpus" and each.status == "skip"]
            return [*self._withheld(absent, request), *found]
        try:
            if refusals and gpu_access.machine_has_driver():
                self._start_without_gpu()
            withheld = self._withheld(refusals, request)
            return [*withheld, *container_requests.send(daemon, image, request, watcher, user, host)]
        except container_requests.NotStarted as error:
            if user and "unable to find" in error.cause:
                raise BadInput(f"The image has no user {user!r}.", "Give --user a number.") from error
            return [bootstrap.no_python(image.name, error.cause)]

    def _start_without_gpu(self) -> None:
        """Docker may have refused the image or the user, and not the GPU."""
        try:
            environment = {"NVIDIA_VISIBLE_DEVICES": "void"}
            command = ["/bin/sh", "-c", ":"]
            self.daemon.run(self.image, command, lambda line: None, environment=environment, user=self.sandbox.user)
        except ContainerRefused as error:
            raise container_requests.NotStarted.of(self.image, error) from error

    def _withheld(self, reasons: Sequence[str], request: Request) -> list[Finding]:
        if not reasons or not gpu_access.machine_has_driver():
            return []
        withheld = _withheld_gpu(reasons[0])
        if request.require_gpu or not self.may_leave_out_gpu:
            raise MachineLacks(withheld.message, withheld.remedy or "")
        return [withheld]


def verify_image(
    daemon: Daemon, image: Image, request: Request, sandbox: Sandbox, note: Callable[[str], None]
) -> list[Finding]:
    """Verifies an image as part of a larger command, which shows a line for each finding and keeps no logs."""
    return DockerLauncher(daemon, image, sandbox, may_leave_out_gpu=True).launch(request, Lines(note))


def _withheld_gpu(reason: str) -> Finding:
    message = f"This machine has an NVIDIA driver, but Docker did not pass a GPU in. {reason}"
    remedy = (
        "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker. "
        "To verify with no GPU, set CUDA_VISIBLE_DEVICES to nothing."
    )
    return Finding("check.gpu", "warn", None, "read", "engine", message, remedy)
