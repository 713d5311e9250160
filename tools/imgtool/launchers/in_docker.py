"""Runs imgprobe in a new Docker container of any image: with a GPU if Docker can pass one in, or under emulation."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from imgprobe.audit.run import ImageConfig
from imgprobe.errors import BadInput, MachineLacks, ToolError
from imgprobe.findings import Finding
from imgprobe.harness.protocol import AnyRequest, EventReader
from imgprobe.harness.verification import Request
from imgprobe.report import identity
from imgprobe.report.progress import Lines, Watcher
from imgprobe.system import child
from imgtool import resources
from imgtool.engine import gpu_access
from imgtool.engine.daemon import ContainerRefused, Daemon, Image
from imgtool.launchers import bootstrap

# This is a volume, so that it can be filled even where the root is read-only.
FOLDER = "/.imgtool"
# torchrun waits for ever if the host's name does not resolve, and the container has no network.
HOSTNAME = "localhost"

_SLOWDOWN = 4
# The image's copy has its bytecode, which saves each probe's process half a second.
_START = """
import contextlib, pathlib, runpy, sys
folder, other = "{own}", "/opt/imgtool/lib"
with contextlib.suppress(OSError):
    files = [x.relative_to(folder) for x in pathlib.Path(folder, "imgprobe").rglob("*") if x.is_file()]
    if all(pathlib.Path(folder, x).read_bytes() == pathlib.Path(other, x).read_bytes() for x in files):
        folder = other
sys.path.insert(0, folder)
runpy.run_module("{module}", run_name="__main__")
"""


class NotStarted(ToolError):
    @classmethod
    def of(cls, image: Image, refusal: ContainerRefused) -> "NotStarted":
        cause = f"A container of {image.name} does not start: {refusal.explanation}"
        return cls(cause, "Check that the image has /bin/sh, and is for this machine's CPU.")


def code_to_run(module: str) -> str:
    """Returns Python code that runs a module of the imgprobe in `FOLDER`, or of the image's if that is the same."""
    return _START.format(own=FOLDER, module=module)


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
    volumes = {FOLDER: {**resources.probe_sources(), **(programs or {})}}
    command = bootstrap.request_command(code_to_run(bootstrap.RESPONDER), request)
    events = EventReader(watcher)
    other_lines: deque[str] = deque(maxlen=50)

    def on_stderr(line: str) -> None:
        if not events.receive(line):
            other_lines.append(line)

    try:
        status, stdout = daemon.run(image, command, on_stderr, user=user, host=host, volumes=volumes, hostname=HOSTNAME)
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
    files: Mapping[str, bytes] | None = None
    """These are put in `FOLDER`."""

    def launch(self, request: Request, watcher: Watcher) -> list[Finding]:
        image = self.image
        request = replace(request, everywhere=True, image_config=asdict(config_of(image)))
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
                found = send(daemon, image, request, watcher, user, {**host, "device_requests": [gpu]}, self.files)
            except NotStarted as error:
                refusals.append(error.cause)
                continue
            # Docker may accept the request, and still give nothing that works.
            absent = [each.message for each in found if each.id == "node.gpus" and each.status == "skip"]
            return [*self._withheld(absent, request), *found]
        try:
            if refusals and gpu_access.machine_has_driver():
                self._start_without_gpu()
            withheld = self._withheld(refusals, request)
            return [*withheld, *send(daemon, image, request, watcher, user, host, self.files)]
        except NotStarted as error:
            if user and "unable to find" in error.cause:
                raise BadInput(f"The image has no user {user!r}.", "Give --user a number.") from error
            return [bootstrap.no_python(image.name, error.cause)]

    def _start_without_gpu(self) -> None:
        """Docker may have refused the image or the user, and not the GPU."""
        try:
            self.daemon.run(self.image, ["/bin/sh", "-c", ":"], user=self.sandbox.user)
        except ContainerRefused as error:
            raise NotStarted.of(self.image, error) from error

    def _withheld(self, reasons: Sequence[str], request: Request) -> list[Finding]:
        if not reasons or not gpu_access.machine_has_driver():
            return []
        withheld = _withheld_gpu(reasons[0])
        if request.require_gpu or not self.may_leave_out_gpu:
            raise MachineLacks(withheld.message, withheld.remedy or "")
        return [withheld]


def verify_image(
    daemon: Daemon,
    image: Image,
    request: Request,
    sandbox: Sandbox,
    watcher: Watcher,
    files: Mapping[str, bytes] | None = None,
) -> list[Finding]:
    """Verifies an image as part of a larger command, which goes on if Docker withholds the GPU."""
    return DockerLauncher(daemon, image, sandbox, may_leave_out_gpu=True, files=files).launch(request, watcher)


def _withheld_gpu(reason: str) -> Finding:
    message = f"This machine has an NVIDIA driver, but Docker did not pass a GPU in. {reason}"
    remedy = (
        "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker. "
        "To verify with no GPU, set CUDA_VISIBLE_DEVICES to nothing."
    )
    return Finding("check.gpu", "warn", None, "read", "engine", message, remedy)


def can_emulate(daemon: Daemon, image: Image) -> bool:
    try:
        return daemon.run(image, ["/bin/sh", "-c", ":"])[0] == 0
    except ContainerRefused:
        return False


def verify_emulated(daemon: Daemon, image: Image, request: Request, note: Callable[[str], None]) -> list[Finding]:
    found = verify_image(daemon, image, replace(request, timeout=request.timeout * _SLOWDOWN), STRICT, Lines(note))
    message = f"The probes {', '.join(request.probes)} ran under emulation of {image.machine}, and not on such a CPU."
    return [Finding("check.emulation", "pass", None, "read", image.id, message), *map(_allowing_for_emulator, found)]


def _allowing_for_emulator(finding: Finding) -> Finding:
    finding = replace(finding, evidence={**finding.evidence, "emulated": True})
    if finding.status != "fail" or not finding.details.ended_early:
        return finding
    message = f"{finding.message.rstrip('.')}. That may be the emulator's doing."
    return replace(finding, status="warn", message=message, remedy="Run `imgtool verify` on a machine with that CPU.")


def start_as_own_user(daemon: Daemon, image: Image, python: str) -> Finding:
    said: list[str] = []
    try:
        status, _ = daemon.run(image, [python, "-c", "pass"], said.append)
        problem = f"Python ended with status {status}. {' '.join(said[-1:])}" if status else None
    except ContainerRefused as error:
        problem = error.explanation
    if problem:
        message = f"The image does not start as its user {image.user}: {problem}"
        remedy = "Correct `user` in the config, and check that no setup script removes it or hides Python from it."
        return Finding("check.user", "fail", None, "ran-on-cpu", image.user, message, remedy)
    message = f"The image starts as {image.user}, and its Python runs."
    return Finding("check.user", "pass", None, "ran-on-cpu", image.user, message)
