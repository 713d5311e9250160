"""Runs this imgtool's own imgprobe in a container of any image, and reads its report."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import docker
import docker.errors

from imgprobe import child, findings
from imgprobe.audit.run import ImageConfig
from imgprobe.errors import BadInput, MachineLacks, ToolError
from imgprobe.findings import Finding
from imgtool import resources
from imgtool.engine import containers
from imgtool.engine.client import Image

# A volume, so that it can be filled even where the root is read-only.
FOLDER = "/.imgtool"
_NO_PYTHON = 127
_PYTHONS = (
    "/opt/imgtool/python python3 python /usr/bin/python3 /opt/*/bin/python /opt/*/*/bin/python /*/.venv/bin/python"
)
_LAUNCH = (
    f'for python in {_PYTHONS}; do "$python" -I -B -c "import sys; sys.exit(sys.version_info < (3, 10))" 2>/dev/null'
    f' && exec "$python" -I -B -c "$@"; done; exit {_NO_PYTHON}'
)
_MAIN = f"import runpy, sys; sys.path.insert(0, '{FOLDER}'); runpy.run_module('imgprobe', run_name='__main__')"


class NotStarted(ToolError):
    pass


def command(arguments: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", _LAUNCH, "sh", _MAIN, *arguments]


def described(image: Image) -> str:
    """The argument that tells the audit what only the engine knows."""
    return "--image-config=" + json.dumps(asdict(config_of(image)))


def config_of(image: Image) -> ImageConfig:
    wanted = ("PATH", "LD_LIBRARY_PATH", "NCCL_NET_PLUGIN", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES")
    return ImageConfig(image.name, {name: image.env[name] for name in wanted if name in image.env}, image.entrypoint)


def run(
    api: docker.APIClient,
    image: Image,
    arguments: Sequence[str],
    on_progress: Callable[[str], None],
    user: str | None = None,
    host: Mapping[str, Any] | None = None,
    programs: Mapping[str, bytes] | None = None,
) -> list[Finding]:
    """`host` is the SDK's host config, and `programs` are put beside imgprobe."""
    # Where NVIDIA's runtime is the default, it would act on the image's own variable and fail with no GPU.
    environment = {} if host and host.get("device_requests") else {"NVIDIA_VISIBLE_DEVICES": "void"}
    said: deque[str] = deque(maxlen=50)

    def on_stderr(line: str) -> None:
        (on_progress if re.match(r"  (pass|warn|fail|skip)  ", line) else said.append)(line)

    try:
        with containers.temporary(
            api, image.id, command([*arguments, "--json"]), host, user=user, volumes=[FOLDER], environment=environment
        ) as container:
            containers.put_files(api, container, FOLDER, {**resources.probe_sources(), **(programs or {})})
            status, stdout = containers.run(api, container, on_stderr)
    except docker.errors.APIError as error:
        raise NotStarted(f"A container of it does not start: {error.explanation}", "It needs /bin/sh.") from error
    return _conclusion(image, status, stdout, "\n".join(said))


def _conclusion(image: Image, status: int, stdout: bytes, stderr: str) -> list[Finding]:
    if status == _NO_PYTHON:
        return [no_python(image, "It has no Python of 3.10 or later that this user can run.")]
    told = re.search(r"^error: (.*)\n  (.*)\Z", stderr, re.MULTILINE)
    for kind in (BadInput, MachineLacks):
        if told and status == kind.status:
            raise kind(told[1], told[2])
    try:
        # An image's own start-up hooks may have printed first.
        return findings.from_json(stdout[stdout.find(b'{\n  "schema"') :])
    except ValueError:
        raise ToolError(
            f"imgprobe ended with status {status} and no report. {child.telling_line(stderr)}".strip(),
            "If the container was killed, give the engine more memory, and try again.",
        ) from None


def no_python(image: Image, message: str) -> Finding:
    remedy = "The probes need /bin/sh, and Python 3.10 or later on PATH."
    return Finding("imports.python", "fail", None, "read", image.name, message, remedy)
