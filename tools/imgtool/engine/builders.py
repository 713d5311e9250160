"""buildx's builders: which one each platform goes to, and whether it can run that platform's programs."""

import functools
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from imgprobe.errors import BadInput, MachineLacks
from imgtool.config import platforms
from imgtool.config.platforms import Platform
from imgtool.engine import command


@dataclass(frozen=True)
class Builder:
    name: str
    native: tuple[Platform, ...]
    """The CPU of each of its nodes."""
    in_engine: bool = True
    """It is an engine's own, and so sees that engine's images and leaves its results there."""
    context: str | None = None
    """That engine's, if it is not the current one."""


@functools.cache
def bake_help() -> str:
    """Distributions number buildx in their own ways, so what it can do is read from here."""
    done = command.docker("buildx", "bake", "--help")
    if done.returncode or "--metadata-file" not in done.stdout:
        raise MachineLacks(
            "Docker has no buildx plugin.",
            "Install the package docker-buildx-plugin (Docker's) or docker-buildx (Debian's).",
        )
    return done.stdout


def own(machine: str) -> Builder:
    """The current engine's, which is named after the Docker context."""
    bake_help()
    return Builder(command.docker("context", "show").stdout.strip() or "default", (platforms.of_machine(machine),))


def parse(flags: Iterable[str]) -> dict[Platform | None, str]:
    """From NAME and PLATFORM=NAME. The first is for every platform that has no other."""
    names: dict[Platform | None, str] = {}
    for word in (each for flag in flags for each in re.split(r"[\s,]+", flag) if each):
        platform, _, name = word.rpartition("=")
        key = platforms.parse(platform)[0] if platform else None
        if not re.fullmatch(r"\w[\w.+-]*", name) or names.setdefault(key, name) != name:
            raise BadInput(f"--builder {word} is not clear.", "Give one NAME, and one PLATFORM=NAME for each platform.")
    return names


def find(name: str, default: Builder) -> Builder:
    if name == default.name:
        return default
    # buildx lets an engine's own builder be used only from that engine's context.
    context = name if command.docker("context", "inspect", name).returncode == 0 else None
    done = command.docker("buildx", "inspect", "--bootstrap", name, context=context)
    if re.search(r"no builder|not found|does not exist", done.stderr) and not done.stdout:
        raise BadInput(f"There is no builder {name!r}.", "See `docker buildx ls`, or make one as in buildkit/.")
    # A node lists its own platform first, after any that were set by hand and bear a star.
    listed = re.findall(r"^Platforms: +(.*)", done.stdout, re.MULTILINE)
    native = [next((x for x in line.split(", ") if "*" not in x), line) for line in listed]
    if done.returncode or not native:
        error = re.search(r"^Error: +(.*)", done.stdout, re.MULTILINE)
        cause = error[1] if error else command.complaint(done)
        raise MachineLacks(f"The builder {name} does not answer: {cause}", f"See `docker buildx inspect {name}`.")
    cpus = tuple(platforms.of_machine(re.split(r"[/*,]", each)[1]) for each in native)
    return Builder(name, cpus, context is not None, context)


def require_emulation(builder: Builder, platform: Platform, base: str) -> None:
    """Tries it, since a builder does not list the emulators that BuildKit itself carries."""
    with tempfile.TemporaryDirectory() as folder:
        lines = f'FROM {base}\nRUN --network=none ["/bin/sh", "-c", "test $(uname -m) = {platform.machine}"]\n'
        Path(folder, "Dockerfile").write_text(lines)
        options = [f"--builder={builder.name}", f"--platform={platform.docker}", "--output=type=cacheonly"]
        done = command.docker(
            "buildx", "build", *options, "--no-cache", "--progress=plain", folder, context=builder.context
        )
    if not done.returncode:
        return
    if "format error" in done.stderr:
        raise MachineLacks(
            f"Some steps must run {platform.docker} programs, and the builder {builder.name} is neither such a "
            "machine nor has an emulator.",
            f"Give one that is with --builder {platform.docker}=NAME, install QEMU on this one (qemu-user-binfmt), "
            "or choose with --platform.",
        )
    raise MachineLacks(
        f"The builder {builder.name} cannot get or run {base} for {platform.docker}: {command.complaint(done)}",
        f"Use a base that is published for {platform.docker}, on a builder that can pull it.",
    )
