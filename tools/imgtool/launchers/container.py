"""Verifies an image in a container, with a GPU if the engine can pass one in."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgprobe.report import identity
from imgprobe.report.progress import Watcher
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import supplied


@dataclass(frozen=True)
class Sandbox:
    user: str | None = None
    read_only: bool = False


# How clusters run images. Whatever imgtool builds must work like this.
STRICT = Sandbox("12345:12345", read_only=True)


def verify_image(
    daemon: Daemon,
    image: Image,
    request: Request,
    sandbox: Sandbox,
    on_progress: Callable[[str], None] | Watcher,
) -> list[Finding]:
    """A Watcher is also told what is going on between findings, and is given the logs."""
    found = _in_container(daemon, image, request, sandbox, on_progress)
    return [identity.known(image.name, image.digests, image.machine), *found]


def _in_container(
    daemon: Daemon,
    image: Image,
    request: Request,
    sandbox: Sandbox,
    on_progress: Callable[[str], None] | Watcher,
) -> list[Finding]:
    arguments = [
        "verify",
        "--all",
        "--send",
        *supplied.flags(request),
        supplied.declared(request),
        supplied.described(image),
    ]
    # NCCL falls back on shared memory between GPUs. Only what is used is taken.
    host: dict[str, Any] = {"shm_size": "8g"}
    if sandbox.read_only:
        # Triton loads the launcher that it compiles, so the folder must allow that.
        host.update(read_only=True, tmpfs={"/tmp": "rw,exec,mode=1777"})

    refusals = []
    for gpu in daemon.gpu_requests():
        try:
            return supplied.run(daemon, image, arguments, on_progress, sandbox.user, {**host, "device_requests": [gpu]})
        except supplied.NotStarted as error:
            refusals.append(error.cause)
    withheld = _withheld_gpu(refusals[0])
    if withheld and request.require_gpu:
        raise MachineLacks(withheld.message, withheld.remedy or "")
    try:
        found = supplied.run(daemon, image, arguments, on_progress, sandbox.user, host)
    except supplied.NotStarted as error:
        if sandbox.user and "unable to find" in error.cause:
            raise BadInput(f"The image has no user {sandbox.user!r}.", "Give --user a number.") from error
        return [supplied.no_python(image.name, error.cause)]
    return [withheld, *found] if withheld else found


def _withheld_gpu(refusal: str) -> Finding | None:
    if not os.path.exists("/dev/nvidiactl"):
        return None
    message = f"This machine has an NVIDIA driver, but the engine did not pass a GPU in. {refusal}"
    remedy = "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker."
    return Finding("check.gpu", "warn", None, "read", "engine", message, remedy)
