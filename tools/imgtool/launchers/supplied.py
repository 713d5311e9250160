"""Runs this imgtool's own imgprobe in a container of any image, and reads its report."""

import json
import re
import shlex
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from imgprobe import declarations, findings, stored_commands
from imgprobe.audit.run import ImageConfig
from imgprobe.errors import BadInput, MachineLacks, ToolError
from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgprobe.report import identity
from imgprobe.report.progress import Lines, Watcher
from imgprobe.system import child
from imgtool import resources
from imgtool.engine.daemon import ContainerRefused, Daemon, Image

# A volume, so that it can be filled even where the root is read-only.
FOLDER = "/.imgtool"
_NO_PYTHON = 127
_PYTHONS = (
    "/opt/imgtool/python python3 python /usr/bin/python3 /opt/*/bin/python /opt/*/*/bin/python /*/.venv/bin/python"
)
_NO_PYTHON_SAID = "imgprobe found no Python"
_MAIN = f"import runpy, sys; sys.path.insert(0, '{FOLDER}'); runpy.run_module('imgprobe', run_name='__main__')"


class NotStarted(ToolError):
    pass


def command(arguments: Sequence[str]) -> list[str]:
    return in_any_python(_MAIN, arguments)


def in_any_python(code: str, arguments: Sequence[str], first: Sequence[str] = ()) -> list[str]:
    """A command that runs the code in the first Python of 3.10 or later that it finds."""
    script = (
        f"for python in {shlex.join(first)} {_PYTHONS}; do"
        ' "$python" -I -B -c "import sys; sys.exit(sys.version_info < (3, 10))" </dev/null 2>/dev/null'
        f' && exec "$python" -I -B -c "$@"; done; echo {_NO_PYTHON_SAID} >&2; exit {_NO_PYTHON}'
    )
    return ["/bin/sh", "-c", script, "sh", code, *arguments]


def flags(request: Request) -> list[str]:
    """What makes `imgprobe verify` do this request."""
    repeated = {"venv": request.venvs, "probe": request.probes, "recipe": request.recipes}
    single = {"arch": request.arch, "ranks": request.ranks, "timeout": f"{request.timeout:.0f}"}
    return [
        *(f"--{name}={value}" for name, values in repeated.items() for value in values),
        *(f"--{name}={value}" for name, value in single.items() if value),
        *["--require-gpu"] * request.require_gpu,
        *[f"--commands={stored_commands.to_json(request.commands)}"] * bool(request.commands),
    ]


def declared(request: Request) -> str:
    """Return the argument that passes on the declarations. An older image's own imgprobe does not accept it."""
    return "--imports=" + declarations.to_json(request.declarations)


def described(image: Image) -> str:
    """The argument that tells the audit what only the engine knows."""
    return "--image-config=" + json.dumps(asdict(config_of(image)))


def config_of(image: Image) -> ImageConfig:
    wanted = ("PATH", "LD_LIBRARY_PATH", "NCCL_NET_PLUGIN", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES")
    return ImageConfig(image.name, {name: image.env[name] for name in wanted if name in image.env}, image.entrypoint)


def run(
    daemon: Daemon,
    image: Image,
    arguments: Sequence[str],
    on_progress: Callable[[str], None] | Watcher,
    user: str | None = None,
    host: Mapping[str, Any] | None = None,
    programs: Mapping[str, bytes] | None = None,
) -> list[Finding]:
    """`host` is the SDK's host config, and `programs` are put beside imgprobe."""
    # Where NVIDIA's runtime is the default, it would act on the image's own variable and fail with no GPU.
    environment = {} if host and host.get("device_requests") else {"NVIDIA_VISIBLE_DEVICES": "void"}
    said: deque[str] = deque(maxlen=50)
    watcher = on_progress if isinstance(on_progress, Watcher) else Lines(on_progress)

    def on_stderr(line: str) -> None:
        if not watcher.receive(line):
            said.append(line)

    try:
        volumes = {FOLDER: {**resources.probe_sources(), **(programs or {})}}
        words = command([*arguments, "--json"])
        status, stdout = daemon.run(
            image, words, on_stderr, environment=environment, user=user, host=host, volumes=volumes
        )
    except ContainerRefused as error:
        raise NotStarted(f"A container of it does not start: {error.explanation}", "It needs /bin/sh.") from error
    if (found := conclusion(image.name, status, stdout, "\n".join(said))) is None:
        raise ToolError(
            f"imgprobe ended with status {status} and no report. {child.telling_line(chr(10).join(said))}".strip(),
            "If the container was killed, give the engine more memory, and try again.",
        )
    return found


def conclusion(name: str, status: int, stdout: bytes, stderr: str) -> list[Finding] | None:
    """The report, if there is one. An error that imgprobe told of is raised again."""
    if status == _NO_PYTHON and _NO_PYTHON_SAID in stderr:
        return [no_python(name, "It has no Python of 3.10 or later that this user can run.")]
    told = re.search(r"^error: (.*)\n  (.*)$", stderr, re.MULTILINE)
    for kind in (BadInput, MachineLacks):
        if told and status == kind.status:
            raise kind(told[1], told[2])
    try:
        # An image's own start-up hooks may have printed first, and a cluster's epilogue last.
        found = findings.from_json(stdout[stdout.index(b'{\n  "schema"') : stdout.rindex(b"]\n}") + 3])
    except ValueError:
        return None
    # imgtool knows better than imgprobe what it has started, and says so itself.
    return [finding for finding in found if finding.id != identity.PROJECT]


def no_python(name: str, message: str) -> Finding:
    remedy = "The probes need /bin/sh, and Python 3.10 or later on PATH."
    return Finding("imports.python", "fail", None, "read", name, message, remedy)
