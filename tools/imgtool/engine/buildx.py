"""Runs buildx. The image arrives in the engine with no tag; naming it is the caller's last step."""

import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from imgprobe.errors import MachineLacks
from imgtool.buildlog import BuildStep, Progress, short_title

Compression = Literal["zstd", "gzip"]

_NETRC_VARIABLE = "IMGTOOL_SECRET_NETRC"
# BuildKit keeps these arguments out of the cache key and the image's history.
_PROXIES = [form for name in ("http_proxy", "https_proxy", "no_proxy") for form in (name, name.upper())]
_HINTS = (
    (r"No space left on device|no space left", "Free some disk, with `docker buildx prune`, and build again."),
    (r"certificate|UnknownIssuer", "Give the mirror's certificate authority with --ca-bundle."),
    (
        r"\b40[13]\b.*(Unauthorized|Forbidden)|error: 40[13]",
        "Give the index's credentials in ~/.netrc, or as uv takes them.",
    ),
    (r"resolve source metadata|pull access denied", "Check --base, and that this machine can pull that image."),
    (r"Unable to locate package python|apt-get: not found", "Use a base whose apt has this Python, such as Debian 13."),
    (r"its own /usr/local/cuda", "Use a base with no CUDA toolkit, such as debian:13-slim."),
    (
        r"resolv|dns error|network \w+ not found|[Cc]onnect",
        "Check the network. An engine with no bridge needs --network host.",
    ),
    (r"Killed|exit code: 137", "The step probably ran out of memory. Give the builder more."),
)


@dataclass(frozen=True)
class Options:
    compression: Compression = "zstd"
    network: str | None = None
    ca_bundle: Path | None = None
    netrc: str = field(default="", repr=False)

    def arguments(self) -> list[str]:
        """What any buildx command needs in order to reach the packages from this machine, credentials apart."""
        arguments = [f"--network={self.network}"] if self.network else []
        if self.ca_bundle:
            arguments.append(f"--secret=id=ca,{_csv_field(f'src={self.ca_bundle}')}")
        return arguments + [f"--build-arg={name}" for name in _PROXIES if os.environ.get(name)]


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
    # Without force, BuildKit reuses a cached layer in whichever compression it was first made.
    output = f"type=docker,compression={options.compression},force-compression=true"
    if options.compression == "zstd":
        output += ",compression-level=1,oci-mediatypes=true"
    with tempfile.TemporaryDirectory() as scratch:
        metadata = Path(scratch, "metadata.json")
        command = ["docker", "buildx", "build", "--progress=plain", "--provenance=false", f"--output={output}"]
        command += [f"--metadata-file={metadata}", *options.arguments()]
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
