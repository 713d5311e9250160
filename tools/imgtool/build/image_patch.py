"""Runs `imgprobe patch` on an image: as a trial in a throwaway container, and as the command of the new layer."""

from collections.abc import Callable, Mapping, Sequence

from imgprobe.findings import Finding
from imgprobe.harness.protocol import PatchRequest
from imgprobe.report.progress import Lines
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import bootstrap, container_requests


def path_of(program: str) -> str:
    """Returns where a program that imgtool brings along is found in the container."""
    return f"{container_requests.FOLDER}/{program}"


def try_patch(
    daemon: Daemon,
    image: Image,
    request: PatchRequest,
    note: Callable[[str], None],
    programs: Mapping[str, bytes] | None = None,
) -> list[Finding]:
    return container_requests.send(daemon, image, request, Lines(note), user="0", programs=programs)


def layer_command(request: PatchRequest, waiver_arguments: Sequence[str]) -> list[str]:
    """Returns the command for a Dockerfile's RUN step. People read its output, so it uses imgprobe's own flags."""
    arguments = ["patch", "--all", f"--arch={request.arch}", f"--ptxas-mode={request.mode}"]
    if request.spare:
        arguments.append(f"--spare={request.spare}")
    arguments += [*waiver_arguments, "--record"]
    return bootstrap.in_any_python(container_requests.code_to_run("imgprobe"), arguments, "imgprobe found no Python")
