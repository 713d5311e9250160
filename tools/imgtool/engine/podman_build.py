"""Builds the rendered Dockerfile with Podman, and tells of it in the lines that buildx would print."""

import os
import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.versions import parse
from imgtool import process
from imgtool.config import platforms, references
from imgtool.config.platforms import Platform
from imgtool.engine import buildcache, client
from imgtool.engine.bakefile import BakeTarget
from imgtool.engine.buildlog import Progress
from imgtool.engine.buildx import Builder, BuildFailed
from imgtool.plan import NEWLINE

_FIRST_WITH_LINK = (5, 6)
_STEP = re.compile(r"(?:\[\d+/\d+\] )?(?:STEP (\d+/\d+): (.*)|COMMIT\b.*)")
_FROM = re.compile(r"(?im)^FROM +(?:--\S+ +)*(\S+)(?: +AS +(\S+))?")


class PodmanBuild:
    def __init__(self) -> None:
        self._version = parse(client.run("--version").stdout.rpartition(" ")[2].strip())

    def default_builder(self, machine: str) -> Builder:
        return Builder("podman", (platforms.of_machine(machine),))

    def find_builder(self, name: str, default: Builder) -> Builder:
        if name != default.name:
            raise BadInput("--builder names a builder of buildx, and the engine is Podman.", "Leave out --builder.")
        return default

    def require_emulation(self, builder: Builder, platform: Platform, base: str) -> None:
        if not os.path.exists(f"/proc/sys/fs/binfmt_misc/qemu-{platform.machine}"):
            raise MachineLacks(
                f"Some steps must run {platform.docker} programs, and this machine has no emulator for them.",
                "Build on such a machine, install QEMU (qemu-user-binfmt), or choose with --platform.",
            )

    def bake(
        self, builder: Builder, targets: Sequence[BakeTarget], progress: Progress, on_line: Callable[[str], None]
    ) -> dict[str, dict[str, Any]]:
        log, made = _Log(on_line), {}
        for target in targets:
            with tempfile.TemporaryDirectory(prefix="imgtool-") as scratch:
                dockerfile, image_id = Path(scratch, "Dockerfile"), Path(scratch, "id")
                text = (target.context / "Dockerfile").read_text("utf-8")
                if self._version < _FIRST_WITH_LINK:
                    text = re.sub(r"(?m)^COPY --link ", "COPY ", text)
                dockerfile.write_text(text, "utf-8")
                build = ["build", f"--file={dockerfile}", f"--iidfile={image_id}", *_flags(target), str(target.context)]
                if not all(_run(command, target, log) for command in (*_pulls(text, target), build)):
                    raise BuildFailed(progress, [target.name])
                made[target.name] = {"containerimage.config.digest": image_id.read_text().strip()}
        return made


def _pulls(dockerfile: str, target: BakeTarget) -> Iterator[list[str]]:
    """Podman does not take a name with no registry to mean Docker Hub, and would ask the user or fail."""
    lines, options = _FROM.findall(dockerfile), target.options
    stages = {"scratch", *(stage for _, stage in lines)}
    for base in dict.fromkeys(base for base, _ in lines if base not in stages and "$" not in base):
        if options.pull or client.run("image", "exists", base).returncode:
            whole = base if references.named_registry(base) else f"docker.io/{base}"
            platform = [f"--platform={options.platform.docker}"] if options.platform else []
            yield [*client.current().transfer("pull", whole), *platform, whole]


def _flags(target: BakeTarget) -> Iterator[str]:
    options = target.options
    # Docker's format has no place for a base's zstd layers, and a push would change the image to convert it.
    yield from ("--layers", "--format=oci", "--force-rm")
    # The image inherits its steps' label, and must not be pruned with them.
    yield from (f"--layer-label={buildcache.PODMAN_LABEL}=1", f"--label={buildcache.PODMAN_LABEL}=0")
    settings = {
        "network": options.network,
        "platform": options.platform and options.platform.docker,
        "target": options.stage,
        "ssh": options.ssh and "default",
        "output": options.folder and f"type=local,dest={options.folder}",
        "no-cache": options.no_cache and "true",
        "build-arg": target.needs_newline and f"{NEWLINE}=\n",
        "secret": options.netrc and f"id=netrc,env={target.netrc_variable}",
    }
    yield from (f"--{name}={value}" for name, value in settings.items() if value)
    yield from (f"--secret={each}" for each in options.secret_mounts)
    yield from (f"--tag={each}" for each in options.tags)
    yield from (f"--label={name}={value}" for name, value in options.labels.items())


def _run(arguments: Sequence[str], target: BakeTarget, log: "_Log") -> bool:
    if arguments[0] == "pull":
        log.begin(f"[internal] pull {arguments[-1]}")
    env = {target.netrc_variable: target.options.netrc}
    with process.start("podman", *arguments, env=env, stdout=PIPE, stderr=STDOUT, process_group=0) as podman:
        try:
            for line in podman.stdout or ():
                log.take(line.decode(errors="replace").rstrip("\r\n"))
        except BaseException:
            os.killpg(podman.pid, signal.SIGINT)
            raise
    log.end(failed=podman.returncode != 0)
    return podman.returncode == 0


class _Log:
    """Podman runs one step at a time, so each line belongs to the step that began last."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line, self._number, self._stage, self._error = on_line, 0, "", ""
        self._began: float | None = None

    def begin(self, title: str) -> None:
        self.end(failed=False)
        self._number, self._began = self._number + 1, time.monotonic()
        self._on_line(f"#{self._number} {title}")

    def take(self, line: str) -> None:
        if step := _STEP.fullmatch(line):
            if start := _FROM.match(step[2] or ""):
                self._stage = start[2] or "image"
            self.begin(f"[{self._stage} {step[1]}] {step[2]}" if step[1] else "exporting to image")
        elif line.startswith("--> Using cache "):
            self._finish("CACHED")
        elif line.startswith("Error: ") and (self._began is None or "building at STEP" in line):
            self._error = line
        elif self._began is not None and not line.startswith("--> "):
            self._on_line(f"#{self._number} {time.monotonic() - self._began:.3f} {line}")

    def end(self, failed: bool) -> None:
        if self._began is not None:
            error = self._error.removeprefix("Error: ") or "Podman failed."
            self._finish(f"ERROR: {error}" if failed else f"DONE {time.monotonic() - self._began:.1f}s")
        elif failed:
            self._on_line(self._error)

    def _finish(self, state: str) -> None:
        self._on_line(f"#{self._number} {state}")
        self._began = None
