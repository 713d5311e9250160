"""Runs buildx. The image arrives in the engine with no tag; naming it is the caller's last step."""

import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from imgprobe.errors import MachineLacks
from imgtool.buildlog import BuildStep, Progress, short_title
from imgtool.plan.model import NEWLINE

Compression = Literal["zstd", "gzip"]

_NETRC_VARIABLE = "IMGTOOL_SECRET_NETRC"
# BuildKit keeps these arguments out of the cache key and the image's history.
_PROXIES = [form for name in ("http_proxy", "https_proxy", "no_proxy") for form in (name, name.upper())]
_HINTS = (
    (r"No space left on device|no space left", "Free some disk, with `docker buildx prune`, and build again."),
    (r"certificate (problem|verif)|UnknownIssuer", "Give the mirror's certificate authority with --ca-bundle."),
    (
        r"\b40[13]\b.*(Unauthorized|Forbidden)|error: 40[13]",
        "Give the index's credentials in ~/.netrc, or as uv takes them.",
    ),
    (r"resolve source metadata|pull access denied", "Check --base, and that this machine can pull that image."),
    (r"apt-get: not found", "Use a base that has apt: Debian, Ubuntu, or one of NVIDIA's Ubuntu images."),
    (r"apt has no Python", "Set `python` to one that the base has, or let uv download one (UV_PYTHON_INSTALL_MIRROR)."),
    (
        r"CUDA_HOME environment variable is not set|nvcc\W.{0,40}(not found|No such file)|has no CUDA toolkit",
        "Use a base that has a CUDA toolkit, or add cuda-toolkit[nvcc,cccl,crt,nvvm,cudart] to the project.",
    ),
    (r"ModuleNotFoundError", "If a package lacks a build requirement, add it to `requires` under [packages.NAME]."),
    (
        r"not resolve|failure resolving|dns error|network \w+ not found|[Ff]ailed to connect|Connection refused",
        "Check the network. An engine with no bridge needs --network host.",
    ),
    (r"Unable to locate package", "Check the names in `apt`."),
    (r"Killed|exit code: 137", "The step probably ran out of memory. Give the builder more."),
)


@dataclass(frozen=True)
class Options:
    compression: Compression | None = "zstd"
    """None leaves the layers that exist as they are."""
    network: str | None = None
    ca_bundle: Path | None = None
    netrc: str = field(default="", repr=False)
    secrets: Mapping[str, str | Path] = field(default_factory=dict)
    """A variable's name or a file, by id."""
    ssh: bool = False

    def arguments(self, context: Path) -> list[str]:
        """What any buildx command needs in order to build the context on this machine, index credentials apart."""
        arguments = [f"--network={self.network}"] * bool(self.network) + ["--ssh=default"] * self.ssh
        for id, source in {**({"ca": self.ca_bundle} if self.ca_bundle else {}), **self.secrets}.items():
            kind = "src" if isinstance(source, Path) else "env"
            arguments.append(f"--secret=id={id},{_csv_field(f'{kind}={source}')}")
        if f"ARG {NEWLINE}" in (context / "Dockerfile").read_text("utf-8"):
            arguments.append(f"--build-arg={NEWLINE}=\n")
        return arguments + [f"--build-arg={name}" for name in _PROXIES if os.environ.get(name)]

    @property
    def output(self) -> str:
        # Without force, BuildKit reuses a cached layer in whichever compression it was first made.
        chosen = f",compression={self.compression},force-compression=true" if self.compression else ""
        return f"type=docker{chosen}" + ",compression-level=1,oci-mediatypes=true" * (self.compression == "zstd")


class BuildFailed(Exception):
    def __init__(self, progress: Progress) -> None:
        step = progress.failed
        self.step = short_title(step.title) if step else "buildx"
        self.tail = "\n".join((step.tail or [step.error]) if step else progress.other)
        hints = (hint for pattern, hint in _HINTS if re.search(pattern, self.tail))
        self.remedy = next(hints, "Mend the cause and build again. Steps that finished are cached.")


def require() -> None:
    try:
        found = subprocess.run(["docker", "buildx", "version"], capture_output=True).returncode == 0
    except OSError:
        raise MachineLacks("The `docker` command is not on PATH.", "Install Docker's client and buildx.") from None
    if not found:
        raise MachineLacks(
            "Docker has no buildx plugin.",
            "Install the package docker-buildx-plugin (Docker's) or docker-buildx (Debian's).",
        )


def build(
    context: Path,
    options: Options,
    progress: Progress,
    on_line: Callable[[str, BuildStep | None], None],
    redact: Callable[[str], str],
) -> list[str]:
    """Returns the ids that the image may go by: engines differ in whether it is the manifest's or the config's."""
    with tempfile.TemporaryDirectory() as scratch:
        metadata = Path(scratch, "metadata.json")
        command = ["docker", "buildx", "build", "--progress=plain", "--provenance=false", f"--output={options.output}"]
        command += [f"--metadata-file={metadata}", f"--builder={_own_builder()}", *options.arguments(context)]
        if options.netrc:
            command.append(f"--secret=id=netrc,env={_NETRC_VARIABLE}")
        with subprocess.Popen(
            [*command, str(context)],
            env={**os.environ, _NETRC_VARIABLE: options.netrc},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            process_group=0,
        ) as process:
            try:
                for raw in process.stdout or ():
                    line = redact(raw.rstrip("\n"))
                    on_line(line, progress.feed(line))
            except BaseException:
                _cancel(process)
                raise
        if process.returncode:
            raise BuildFailed(progress)
        made = json.loads(metadata.read_text())
    return [made[key] for key in ("containerimage.digest", "containerimage.config.digest") if key in made]


def _own_builder() -> str:
    """The builder inside the engine, which alone sees the engine's images. It is named after the Docker context."""
    return subprocess.run(["docker", "context", "show"], capture_output=True, text=True).stdout.strip() or "default"


def _cancel(process: subprocess.Popen[str]) -> None:
    """The `docker` command and its plugin are two processes, and the plugin must hear it to stop the steps."""
    try:
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=10)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        pass


def _csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\n]', text) else text
