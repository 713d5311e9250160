"""Finds buildx's builders, and runs a build on one. Images arrive with no tag, which the caller gives them last."""

import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from imgprobe.errors import BadInput, MachineLacks
from imgtool import process
from imgtool.config import platforms
from imgtool.config.platforms import Platform
from imgtool.engine import bakefile, client, compatibility
from imgtool.engine.bakefile import BakeTarget
from imgtool.engine.buildlog import Progress

# A build that is cancelled just as BuildKit commits a step leaves a record whose files are gone. Every later build
# then fails on it, and no prune removes it while the engine runs.
_LOST = r"during finalize: .*snapshot \w+ does not exist"
_BUILDER_FAULT = (
    r"^(?!.*(did not complete successfully|failed to push|resolve source metadata))"
    r".*(DeadlineExceeded|context deadline exceeded|code = Unavailable|error reading from server|Cannot connect to)"
)
_UNNAMED = {"docker": "buildx", "podman": "Podman"}
_HINTS = (
    (r"No space left on device|no space left", "Free some disk, with `imgtool prune`, and build again."),
    (r"max depth exceeded", "The image has more than Docker's 125 layers. Join some steps, or use a smaller base."),
    (_LOST, "BuildKit's cache is damaged. Restart Docker or the builder, run `docker buildx prune`, and build again."),
    (r"failed to push|push access denied", "Check the registry, and `docker login`. The build itself is cached."),
    (
        r"[Cc]ache export is not supported|Attestation is not supported",
        "Turn on Docker's containerd image store, or give --builder another builder.",
    ),
    (r"network.host is not allowed", "Start the builder with the entitlement network.host, or leave out --network."),
    (r"certificate (problem|verif)|UnknownIssuer", "Give the mirror's certificate authority with --ca-bundle."),
    (
        r"\b40[13]\b.*(Unauthorized|Forbidden)|error: 40[13]",
        "Give the index's credentials in ~/.netrc, or as uv takes them.",
    ),
    (
        r"resolve source metadata|pull access denied|(initializing|from) source docker://",
        "Check --base, and that this machine can pull that image.",
    ),
    (
        r"finds no torch in the base image",
        "Set `base` to an image that has torch, `python` to its Python, and the venv's `system-site-packages` to "
        "true. Or remove the override of torch and run `uv lock`.",
    ),
    (
        r"A (virtual environment|directory|file) already exists at",
        "The base image or a step has put something where a venv goes. Give yours another place in the config: "
        '`path = "/opt/own-venv"` under [venvs.default], or under that venv\'s name.',
    ),
    (
        r"but the base image has version",
        "Change that requirement or the base, or set the venv's `system-site-packages` to false to install your own.",
    ),
    (r"FAIL patch\.", "Follow the remedy in the log, or add a [[waive]] with that finding's id to the config."),
    (r"(useradd|groupadd): ", "Set `user` to a lower-case name, or to a number."),
    (r"apt-get: (command )?not found", "Use a base that has apt: Debian, Ubuntu, or one of NVIDIA's Ubuntu images."),
    (r"apt has no Python", "Set `python` to one that the base has, or let uv download one (UV_PYTHON_INSTALL_MIRROR)."),
    (
        r"CUDA_HOME environment variable is not set|nvcc\W.{0,40}(not found|No such file)|has no CUDA toolkit",
        "Use a base that has a CUDA toolkit, or add cuda-toolkit[nvcc,cccl,crt,nvvm,cudart] to the project.",
    ),
    (
        r"(?s)ModuleNotFoundError.*/step/run '?steps\.final",
        "Add the package that has that module to the project's dependencies, and lock again.",
    ),
    (
        r"(?s)ModuleNotFoundError.*/step/run ",
        "This step runs before the venvs exist. Install that module in the step, or make it a `final` step.",
    ),
    (r"ModuleNotFoundError", "If a package lacks a build requirement, add it to `requires` under [packages.NAME]."),
    (
        r"not resolve|failure resolving|dns error|network \w+ not found|[Ff]ailed to connect|Connection refused",
        "Check the network. Docker with no bridge network needs --network host.",
    ),
    (
        r"Failed to (download|extract|fetch)|transfer closed|Connection reset|Hash Sum mismatch",
        "A download broke off. Build again: layers that finished are kept.",
    ),
    (r"Unable to locate package", "Check the names in `apt`."),
    (r"no policy.json file", "Copy the policy.json that came with Podman to ~/.config/containers."),
    (r"insufficient UIDs|setgroups .* failed", "Rootless Podman needs a line for you in /etc/subuid and /etc/subgid."),
    (r"Killed|exit (code:|status) 137", "The step probably ran out of memory. Give the builder more memory."),
)


@dataclass(frozen=True)
class Builder:
    name: str
    native: tuple[Platform, ...]
    """These are the platforms that its nodes run without emulation."""
    in_engine: bool = True
    """It is built into a Docker daemon, so it sees that daemon's images and leaves its results there."""
    context: str | None = None
    """This Docker context reaches that daemon, if it is not the current one."""


def parse_builders(flags: Iterable[str]) -> dict[Platform | None, str]:
    """Read NAME and PLATFORM=NAME. A bare NAME, under the key None, serves every platform that has no other."""
    names: dict[Platform | None, str] = {}
    for word in (each for flag in flags for each in re.split(r"[\s,]+", flag) if each):
        platform, _, name = word.rpartition("=")
        key = platforms.parse(platform)[0] if platform else None
        if not re.fullmatch(r"\w[\w.+-]*", name) or names.setdefault(key, name) != name:
            raise BadInput(
                f"--builder {word} is not a builder's name, or is a second builder for the same platform.",
                "Give at most one NAME, and one PLATFORM=NAME for each platform.",
            )
    return names


class BuildFailed(Exception):
    def __init__(self, progress: Progress, targets: Sequence[str]) -> None:
        step = progress.failed
        self.step = progress.shown_title(step) if step else _UNNAMED[client.current().program]
        self.unmasked_tail = "\n".join([*step.tail, step.error] if step else progress.last_words)
        self.tail = progress.redact(self.unmasked_tail)
        self.is_the_builders = bool(re.search(_BUILDER_FAULT, step.error if step else self.unmasked_tail, re.MULTILINE))
        """The builder stopped answering or ran out of time, so no step is at fault."""
        self.failed_step = step
        self.compiler_error = progress.redact(step.compiler_error) if step else ""
        hints = (hint for pattern, hint in _HINTS if re.search(pattern, self.unmasked_tail))
        usual = "Fix the error at the end of this step's log, and build again. Steps that finished are cached."
        if self.compiler_error:
            usual = (
                "Fix that error, or choose a release that compiles with this torch and CUDA. A missing header may need "
                "`build-apt`, and `patches` under [packages.NAME] changes another project's source."
            )
        self.remedy = next(hints, f"{usual} `imgtool build --debug` opens a shell in the step." if step else usual)
        named = [name for name in targets if len(targets) == 1 or (step and step.scope[:1] == [name])]
        self.target = named[0] if named else None
        """This target failed, if the log says which. bake cancels the others."""
        self.damaged_stage = ((step and step.stage) or "image") if re.search(_LOST, self.unmasked_tail) else None
        """This stage met a damaged cache record. Running it again makes a newer record, which BuildKit prefers."""


class Buildx:
    def __init__(self) -> None:
        self._context = client.run("context", "show").stdout.strip() or "default"

    def version_line(self) -> str:
        _require_bake()
        return client.run("buildx", "version").stdout

    def default_builder(self, machine: str) -> Builder:
        """Return the current daemon's own builder, which is named after the Docker context."""
        return Builder(self._context, (platforms.of_machine(machine),))

    def find_builder(self, name: str, default: Builder) -> Builder:
        if name == default.name:
            return default
        _require_bake()
        # buildx lets an engine's own builder be used only from that engine's context.
        context = name if client.run("context", "inspect", name).returncode == 0 else None
        done = client.run("buildx", "inspect", "--bootstrap", name, context=context)
        if re.search(r"no builder|not found|does not exist", done.stderr) and not done.stdout:
            raise BadInput(f"There is no builder {name!r}.", "See `docker buildx ls`, or make one as in buildkit/.")
        # A node lists its own platform first, after any that were set by hand and bear a star.
        listed = re.findall(r"^Platforms: +(.*)", done.stdout, re.MULTILINE)
        native = [next((x for x in line.split(", ") if "*" not in x), line) for line in listed]
        if done.returncode or not native:
            error = re.search(r"^Error: +(.*)", done.stdout, re.MULTILINE)
            cause = error[1] if error else client.error_line(done)
            raise MachineLacks(f"The builder {name} does not answer: {cause}", f"See `docker buildx inspect {name}`.")
        cpus = tuple(platforms.of_machine(re.split(r"[/*,]", each)[1]) for each in native)
        return Builder(name, cpus, context is not None, context)

    def require_emulation(self, builder: Builder, platform: Platform, base: str) -> None:
        """Run a program for that platform, since a builder does not list the emulators that BuildKit itself carries."""
        _require_bake()
        with tempfile.TemporaryDirectory() as folder:
            lines = f'FROM {base}\nRUN --network=none ["/bin/sh", "-c", "test $(uname -m) = {platform.machine}"]\n'
            Path(folder, "Dockerfile").write_text(lines)
            options = [f"--builder={builder.name}", f"--platform={platform.docker}", "--output=type=cacheonly"]
            done = client.run(
                "buildx", "build", *options, "--no-cache", "--progress=plain", folder, context=builder.context
            )
        if not done.returncode:
            return
        if "format error" in done.stderr:
            raise MachineLacks(
                f"Some steps must run {platform.docker} programs, and the builder {builder.name} is neither such a "
                "machine nor has an emulator.",
                f"Name a native builder with --builder {platform.docker}=NAME, install QEMU on this machine "
                "(qemu-user-binfmt), or choose with --platform.",
            )
        cause = client.error_line(done)
        raise MachineLacks(
            f"The builder {builder.name} cannot get or run {base} for {platform.docker}: {cause}",
            f"Use a base that is published for {platform.docker}, on a builder that can pull it.",
        )

    def bake(
        self, builder: Builder, targets: Sequence[BakeTarget], progress: Progress, on_line: Callable[[str], None]
    ) -> dict[str, dict[str, Any]]:
        """Build the targets, and return what buildx says of each image."""
        _require_bake()
        with tempfile.TemporaryDirectory() as scratch:
            metadata = Path(scratch, "metadata.json")
            options = ["--progress=plain", f"--metadata-file={metadata}", f"--builder={builder.name}"]
            names = [target.name for target in targets]
            command = ["docker", "buildx", "bake", *options, *_definitions(targets, Path(scratch)), *names]
            env = client.environment(builder.context)
            env |= {target.netrc_variable: target.options.netrc for target in targets}
            # It would ask before reading each context, secret and cache that it has just been given.
            env["BUILDX_BAKE_ENTITLEMENTS_FS"] = "0"
            with process.start(*command, cwd=scratch, env=env, stdout=PIPE, stderr=STDOUT, process_group=0) as bake:
                try:
                    for line in bake.stdout or ():
                        on_line(line.decode(errors="replace").rstrip("\r\n"))
                except BaseException:
                    _cancel(bake)
                    raise
            if bake.returncode:
                raise BuildFailed(progress, names)
            made = json.loads(metadata.read_text())
        return {name: made.get(name) or {} for name in names}


def _require_bake() -> None:
    """A build in which nothing has changed does not ask, since that takes a tenth of its time."""
    if not compatibility.has_bake():
        raise MachineLacks(
            "Docker has no buildx plugin.",
            "Install the package docker-buildx-plugin (Docker's) or docker-buildx (Debian's).",
        )


def _definitions(targets: Sequence[BakeTarget], folder: Path) -> list[str]:
    (folder / "bake.json").write_text(bakefile.text(targets))
    arguments = ["--file=bake.json"]
    if compatibility.bake_has_entitlements():
        if any(target.options.network == "host" for target in targets):
            arguments.append("--allow=network.host")
        if any(target.options.ssh for target in targets):
            arguments.append("--allow=ssh")
    elif networks := bakefile.networks(targets):
        (folder / "compose.yaml").write_text(networks)
        arguments.insert(0, "--file=compose.yaml")
    return arguments


def _cancel(bake: subprocess.Popen[bytes]) -> None:
    """The `docker` command and its plugin are two processes, and the plugin must hear it to stop the steps."""
    try:
        os.killpg(bake.pid, signal.SIGINT)
        bake.communicate(timeout=10)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        os.killpg(bake.pid, signal.SIGKILL)
    except ProcessLookupError:
        pass
