"""The container of `run` and `shell`: the caller's user id, folders and GPUs."""

import contextlib
import io
import os
import posixpath
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from imgprobe import masking
from imgprobe.errors import BadInput, MachineLacks
from imgtool import process
from imgtool.config import config_file
from imgtool.context import mount_points
from imgtool.engine import client, containers, gpu_access
from imgtool.engine.client import csv_field
from imgtool.engine.daemon import Daemon, Image, remove_abandoned

# Data loaders and NCCL use shared memory. Only what is used is taken.
SHARED_MEMORY = "16g"
STACK_BYTES = 2**26
SHELL = ("/bin/sh", "-c", "if command -v bash >/dev/null; then exec bash; fi; exec sh")
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_MOST_LINKS = 40
INFINIBAND = Path("/dev/infiniband")
_CA_BUNDLE = "/.imgtool-ca.pem"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
# The login is beside these folders, and stays outside the container.
_HUGGING_FACE = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets"}


@dataclass(frozen=True)
class Mount:
    source: Path | str
    """This is a path on this machine, or the name of a volume."""
    target: str
    read_only: bool = False

    @property
    def kind(self) -> str:
        return "bind" if isinstance(self.source, Path) else "volume"

    def flag(self) -> str:
        fields = [f"type={self.kind}", f"source={self.source}", f"target={self.target}", *["readonly"] * self.read_only]
        # Docker's client refuses a value that ends in a space.
        return "--mount=" + ",".join(csv_field(f"{each}/" if each[-1].isspace() else each) for each in fields)

    def for_api(self) -> dict[str, object]:
        return {"Type": self.kind, "Source": str(self.source), "Target": self.target, "ReadOnly": self.read_only}


@dataclass(frozen=True)
class ContainerSettings:
    user: str
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    """Of two with one target, the later is used."""
    network: str | None
    workdir: str | None = None
    """With None, the command starts in the image's own working folder."""
    name: str = field(default_factory=containers.new_name)
    ports: Sequence[str] = ()
    devices: Sequence[str] = ()
    """These are InfiniBand's, which also need memory that can be locked without limit."""

    @property
    def hostname(self) -> str | None:
        """torchrun waits for ever if the host's name does not resolve. A network that is joined brings its own."""
        return None if re.fullmatch(r"host|container:.*", self.network or "") else "localhost"


def callers_user(daemon: Daemon) -> str:
    """Under a rootless engine, the container's root is the caller."""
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


def read_variables(path: Path) -> dict[str, str]:
    """Read a .env file. A name with no value passes this machine's on."""
    from dotenv.parser import parse_stream

    flags = []
    for line in parse_stream(io.StringIO(config_file.read_text(path))):
        if line.error:
            raise BadInput(f"Line {line.original.line} of {path} cannot be read.", "Write it as NAME=VALUE.")
        if line.key:
            flags.append(line.key if line.value is None else f"{line.key}={line.value}")
    return parse_variables(flags)


def parse_port(flag: str) -> str:
    """Docker would publish a port to the whole network. Here that takes an address, such as 0.0.0.0."""
    parts = re.fullmatch(r"(?:([\d.]+|\[[\da-fA-F:]+\]):(?=\d+:))?(?:(\d+):)?(\d+)(/tcp|/udp)?", flag, re.ASCII)
    if not parts or not all(0 < int(each) < 2**16 for each in (parts[2] or parts[3], parts[3])):
        raise BadInput(f"{flag!r} is not a port.", "Write 6006, HOST_PORT:6006 or ADDRESS:HOST_PORT:6006.")
    return f"{parts[1] or '127.0.0.1'}:{parts[2] or parts[3]}:{parts[3]}{parts[4] or ''}"


def parse_volume(flag: str, folder: Path = Path(), origin: str = "--volume") -> Mount:
    """Either path may have a colon, so the source is the shortest start of the text that exists."""
    paths = re.sub(r":r[ow]\Z", "", flag)
    for end in [*(match.start() for match in re.finditer(":/", paths)), len(paths)]:
        if end and os.path.exists(path := folder / os.path.expanduser(paths[:end])):
            source = path.resolve()
            return Mount(source, paths[end + 1 :] or str(source), flag.endswith(":ro"))
    raise BadInput(
        f"{origin} {flag} names nothing on this machine.", "Write PATH or PATH:/IN/CONTAINER, and :ro if needed."
    )


def gpu_flags(daemon: Daemon, count: int | None, note: Callable[[str], None]) -> list[str]:
    visible = gpu_access.visible()
    if not gpu_access.machine_has_driver() or visible == []:
        if count:
            raise MachineLacks("No GPU is visible on this machine.", "Add --simulate b300, or leave out --gpus.")
        note("No GPU is visible here, so this runs on the CPU. `imgtool run --simulate b300` gives it a simulated one.")
        # Where NVIDIA's runtime is the default, it would obey the image's own value and fail.
        return ["--env=NVIDIA_VISIBLE_DEVICES=void"]
    if visible and count and count > len(visible):
        raise MachineLacks(f"--gpus is {count}, but this process may use only {len(visible)}.", "Ask for fewer GPUs.")
    chosen = (visible or [str(index) for index in range(count or 0)])[:count]
    if daemon.has_only_cdi():
        return [f"--device=nvidia.com/gpu={each}" for each in chosen or ["all"]]
    return ["--gpus=" + (csv_field(f"device={','.join(chosen)}") if chosen else "all")]


@contextlib.contextmanager
def mountable(image: Image, settings: ContainerSettings) -> Iterator[ContainerSettings]:
    """Give each mount that lies inside another a mount point, and clean up even if this process is killed."""
    settings, points = _with_mount_points(image, settings)
    with containers.if_killed(clean_up, settings.name, *map(str, points)), mount_points.held(points):
        yield settings


def lasting(image: Image, settings: ContainerSettings) -> ContainerSettings:
    """Make the mount points for a container that another program starts. The engine would make them as root."""
    settings, points = _with_mount_points(image, settings)
    for path, is_folder in points.items():
        mount_points.create(path, is_folder)
    return settings


def _with_mount_points(image: Image, settings: ContainerSettings) -> tuple[ContainerSettings, dict[Path, bool]]:
    """Also return the paths of this machine that must exist, each after its parent, and whether each is a folder."""
    sources = {posixpath.normpath(mount.target): mount.source for mount in settings.mounts}
    mounts = [replace(mount, target=_followed(mount.target, sources)) for mount in settings.mounts]
    mounts = list({mount.target: mount for mount in mounts}.values())
    sources = {mount.target: mount.source for mount in mounts}
    is_folder = {}
    for target in (*sources, *(_followed(volume, sources) for volume in image.volumes)):
        for place in (*PurePosixPath(target).parents, PurePosixPath(target)):
            if path := _on_this_machine(place, sources):
                source = sources.get(str(place))
                is_folder[path] = not isinstance(source, Path) or source.is_dir()
    return replace(settings, mounts=mounts), dict(sorted(is_folder.items()))


def clean_up(name: str, *paths: str) -> None:
    remove_abandoned(name)
    mount_points.release(map(Path, paths))


def _on_this_machine(place: PurePosixPath, sources: Mapping[str, Path | str]) -> Path | None:
    """Return what a path of the container is before anything is mounted on it, unless it is the image's."""
    for parent in place.parents:
        if (source := sources.get(str(parent))) is not None:
            return source / place.relative_to(parent) if isinstance(source, Path) else None
    return None


def _followed(target: str, sources: Mapping[str, Path | str]) -> str:
    """Return where a mount ends up. The container follows a link in a mounted folder, such as .venv, by its text."""
    path = PurePosixPath(posixpath.normpath(target))
    for _ in range(_MOST_LINKS):
        for place in (*reversed(path.parents), path):
            if (here := _on_this_machine(place, sources)) and here.is_symlink():
                path = PurePosixPath(posixpath.normpath(place.parent / here.readlink() / path.relative_to(place)))
                break
        else:
            break
    return str(path)


def arguments(image: Image, settings: ContainerSettings, gpus: Sequence[str], words: Sequence[str]) -> list[str]:
    """With no words, the image's own entrypoint and command run."""
    flags = ["--rm", "--interactive", "--pull=never", *["--tty"] * _has_terminal(), *gpus, *machine_flags(settings)]
    flags += [f"--name={settings.name}", f"--label={containers.LABEL}=1"]
    flags += [mount.flag() for mount in settings.mounts]
    inherited = {**os.environ, **_for_the_client(settings)}
    for name, value in settings.env.items():
        # A value that Docker can take from the environment stays out of the list of processes.
        flags.append(f"--env={name}" if inherited.get(name) == value else f"--env={name}={value}")
    if words:
        flags.append("--entrypoint=")
    return ["run", *flags, image.id, *words]


def machine_flags(settings: ContainerSettings) -> list[str]:
    """Return the flags of `docker run` for all of the settings but the name, the mounts and the variables."""
    engine = client.current()
    flags = [*["--init"] * engine.has_init(), f"--user={settings.user}"]
    flags += [f"--security-opt={each}" for each in engine.security_options]
    flags += [f"--shm-size={SHARED_MEMORY}", f"--ulimit=stack={STACK_BYTES}"]
    if settings.network:
        flags.append(f"--network={settings.network}")
    if settings.hostname:
        flags.append(f"--hostname={settings.hostname}")
    if settings.workdir:
        flags.append(f"--workdir={settings.workdir}")
    flags += [f"--publish={port}" for port in settings.ports if settings.hostname]
    flags += [f"--device={device}" for device in settings.devices] + ["--ulimit=memlock=-1"] * bool(settings.devices)
    return flags


def _for_the_client(settings: ContainerSettings) -> dict[str, str]:
    """Return the variables that Docker's client passes on, so that no command line has a secret."""
    return {name: value for name, value in settings.env.items() if masking.is_secret(name, value)}


def _has_terminal() -> bool:
    return os.isatty(0) and os.isatty(1)


def run(daemon: Daemon, image: Image, settings: ContainerSettings, gpus: Sequence[str], words: Sequence[str]) -> int:
    """Return the command's exit status. It gets each signal once, through Docker's client."""
    # A client that reads the terminal stays in this process's job. Ctrl-C then reaches it, unless it has --tty.
    shares_terminal = os.isatty(0)
    gets_keys = shares_terminal and not _has_terminal()
    command = arguments(image, settings, gpus, words)
    sys.stdout.flush()
    started = process.start(
        client.current().program,
        *command,
        remedy=client.current().remedy,
        env=_for_the_client(settings),
        secrets=settings.env,
        stdin=None,
        start_new_session=not shares_terminal,
    )

    def pass_on(number: int) -> None:
        if not (gets_keys and number in _FROM_KEYBOARD and _is_in_foreground()):
            started.send_signal(number)

    try:
        with containers.handling((*_PASSED_ON, *_FROM_KEYBOARD), pass_on):
            status = started.wait()
    finally:
        started.kill()
        # The client may have ended first, as when its output was closed.
        daemon.end_container(settings.name)
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


def with_host_extras(settings: ContainerSettings, image: Image, ca_bundle: Path | None) -> ContainerSettings:
    """What the user or the image has set is left as it is."""
    given = {**image.env, **settings.env}
    mounts, env = [], dict[str, str]()
    if ca_bundle and (unset := [name for name in _CA_VARIABLES if name not in given]):
        mounts.append(Mount(ca_bundle.resolve(), _CA_BUNDLE, read_only=True))
        env |= dict.fromkeys(unset, _CA_BUNDLE)
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    for variable, name in _HUGGING_FACE.items():
        folder = Path(os.environ.get(variable) or Path(home, name)).expanduser()
        if os.path.isdir(folder) and not {variable, "HF_HOME"} & given.keys():
            mounts.append(Mount(folder.resolve(), target := f"/.huggingface/{name}"))
            env[variable] = target
    devices = sorted(str(each) for each in INFINIBAND.glob("*") if not each.is_dir())
    return replace(settings, mounts=[*mounts, *settings.mounts], env={**env, **settings.env}, devices=devices)
