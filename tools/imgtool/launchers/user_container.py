"""The container of `run` and `shell`: the caller's user id, folders and GPUs."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from imgprobe.errors import BadInput, MachineLacks
from imgtool.engine import docker_command, gpu_access
from imgtool.engine.daemon import Daemon, Image
from imgtool.plan.caches import csv_field

# Data loaders and NCCL use shared memory. Only what is used is taken.
SHARED_MEMORY = "16g"


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    read_only: bool = False

    def flag(self) -> str:
        fields = ["type=bind", f"source={self.source}", f"target={self.target}", *["readonly"] * self.read_only]
        # Docker's client refuses a value that ends in a space.
        return "--mount=" + ",".join(csv_field(f"{each}/" if each[-1].isspace() else each) for each in fields)


@dataclass(frozen=True)
class ContainerSettings:
    user: str
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    network: str | None
    workdir: str | None = None
    """With None, the command starts in the image's own working folder."""


def callers_user(daemon: Daemon) -> str:
    """Under rootless Docker, the container's root is the caller."""
    return "0:0" if daemon.is_rootless() else f"{os.getuid()}:{os.getgid()}"


def parse_variables(flags: Sequence[str]) -> dict[str, str]:
    variables = {}
    for flag in flags:
        name, has_value, value = flag.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise BadInput(f"{name!r} is not an environment variable's name.", "Give --env NAME or NAME=VALUE.")
        if has_value or name in os.environ:
            variables[name] = value if has_value else os.environ[name]
    return variables


def parse_volume(flag: str) -> Mount:
    """Either path may have a colon, so the source is the shortest start of the text that exists."""
    paths = re.sub(r":r[ow]\Z", "", flag)
    for end in [*(match.start() for match in re.finditer(":/", paths)), len(paths)]:
        if end and os.path.exists(paths[:end]):
            source = Path(paths[:end]).resolve()
            return Mount(source, paths[end + 1 :] or str(source), flag.endswith(":ro"))
    raise BadInput(
        f"--volume {flag} names nothing on this machine.", "Write PATH or PATH:/IN/CONTAINER, and :ro if needed."
    )


def gpu_flags(daemon: Daemon, count: int | None, note: Callable[[str], None]) -> list[str]:
    visible = gpu_access.visible()
    if not gpu_access.machine_has_driver() or visible == []:
        if count:
            raise MachineLacks("No GPU is visible on this machine.", "Add --simulate b300, or leave out --gpus.")
        note("No GPU is visible here, so this runs on the CPU. `imgtool run --simulate b300` gives it a simulated one.")
        # Where NVIDIA's runtime is the default, it would obey the image's own value and fail.
        return ["--env=NVIDIA_VISIBLE_DEVICES=void"]
    chosen = (visible or [str(index) for index in range(count or 0)])[:count]
    if daemon.has_only_cdi():
        return [f"--device=nvidia.com/gpu={each}" for each in chosen or ["all"]]
    return ["--gpus=" + (csv_field(f"device={','.join(chosen)}") if chosen else "all")]


def arguments(image: Image, settings: ContainerSettings, gpus: Sequence[str], words: Sequence[str]) -> list[str]:
    """With no words, the image's own entrypoint and command run."""
    flags = ["--rm", "--init", "--interactive", "--pull=never", f"--user={settings.user}", *gpus]
    flags += [f"--shm-size={SHARED_MEMORY}", "--ulimit=stack=67108864"]
    if os.isatty(0) and os.isatty(1):
        flags.append("--tty")
    if settings.network:
        flags.append(f"--network={settings.network}")
    if settings.network != "host":
        # torchrun waits for ever if the host's name does not resolve.
        flags.append("--hostname=localhost")
    if settings.workdir:
        flags.append(f"--workdir={settings.workdir}")
    flags += [mount.flag() for mount in settings.mounts]
    for name, value in settings.env.items():
        # A value that Docker can take from the environment stays out of the list of processes.
        flags.append(f"--env={name}" if os.environ.get(name) == value else f"--env={name}={value}")
    if words:
        flags.append("--entrypoint=")
    return ["run", *flags, image.id, *words]


def become(image: Image, settings: ContainerSettings, gpus: Sequence[str], words: Sequence[str]) -> NoReturn:
    sys.stdout.flush()
    docker_command.become(*arguments(image, settings, gpus, words), variables=settings.env)
