"""Runs buildx bake. Images arrive with no tag; naming them is the caller's last step."""

import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from imgtool.engine import bakefile, builders, command
from imgtool.engine.bakefile import BakeTarget
from imgtool.engine.builders import Builder
from imgtool.engine.buildlog import Progress, short_title

# A build that is cancelled just as BuildKit commits a step leaves a record whose files are gone. Every later build
# then fails on it, and no prune removes it while the engine runs.
_LOST = r"during finalize: .*snapshot \w+ does not exist"
_HINTS = (
    (r"No space left on device|no space left", "Free some disk, with `imgtool prune`, and build again."),
    (_LOST, "BuildKit's cache is damaged. Restart the engine or builder, run `docker buildx prune`, and build again."),
    (r"failed to push|push access denied", "Check the registry, and `docker login`. The build itself is cached."),
    (
        r"[Cc]ache export is not supported|Attestation is not supported",
        "Turn on the engine's containerd image store, or give --builder another builder.",
    ),
    (r"network.host is not allowed", "Start the builder with the entitlement network.host, or leave out --network."),
    (r"certificate (problem|verif)|UnknownIssuer", "Give the mirror's certificate authority with --ca-bundle."),
    (
        r"\b40[13]\b.*(Unauthorized|Forbidden)|error: 40[13]",
        "Give the index's credentials in ~/.netrc, or as uv takes them.",
    ),
    (r"resolve source metadata|pull access denied", "Check --base, and that this machine can pull that image."),
    (
        r"finds no torch in the base image",
        "Set `base` to an image that has torch, `python` to its Python, and the venv's `system-site-packages` to "
        "true. Or remove the override of torch and run `uv lock`.",
    ),
    (r"FAIL patch\.", "Follow the remedy in the log, or add a [[waive]] with that finding's id to the config."),
    (r"(useradd|groupadd): ", "Set `user` to a lower-case name, or to a number."),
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
    (
        r"Failed to (download|extract|fetch)|transfer closed|Connection reset|Hash Sum mismatch",
        "A download broke off. Build again: layers that finished are kept.",
    ),
    (r"Unable to locate package", "Check the names in `apt`."),
    (r"Killed|exit code: 137", "The step probably ran out of memory. Give the builder more."),
)


class BuildFailed(Exception):
    def __init__(self, progress: Progress, targets: Sequence[str]) -> None:
        step = progress.failed
        self.step = short_title(step.title) if step else "buildx"
        self.tail = "\n".join([*step.tail, step.error] if step else progress.other)
        hints = (hint for pattern, hint in _HINTS if re.search(pattern, self.tail))
        self.remedy = next(hints, "Mend the cause and build again. Steps that finished are cached.")
        named = [name for name in targets if len(targets) == 1 or (step and step.scope[:1] == [name])]
        self.target = named[0] if named else None
        """The one that it is known to have stopped. bake cancels the others."""
        self.damaged_stage = ((step and step.stage) or "image") if re.search(_LOST, self.tail) else None
        """The stage that met a damaged record. Running it afresh makes a newer record, which BuildKit prefers."""


def bake(
    builder: Builder, targets: Sequence[BakeTarget], progress: Progress, on_line: Callable[[str], None]
) -> dict[str, list[str]]:
    """Returns the ids that each image may go by: engines differ in whether it is the manifest's or the config's."""
    with tempfile.TemporaryDirectory() as scratch:
        metadata = Path(scratch, "metadata.json")
        options = ["--progress=plain", f"--metadata-file={metadata}", f"--builder={builder.name}"]
        with subprocess.Popen(
            ["docker", "buildx", "bake", *options, *_definitions(targets, Path(scratch)), *(x.name for x in targets)],
            cwd=scratch,
            env={
                **command.environment(builder.context),
                **{target.netrc_variable: target.options.netrc for target in targets},
                # It would ask before reading each context, secret and cache that it has just been given.
                "BUILDX_BAKE_ENTITLEMENTS_FS": "0",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            process_group=0,
        ) as process:
            try:
                for line in process.stdout or ():
                    on_line(line.rstrip("\n"))
            except BaseException:
                _cancel(process)
                raise
        if process.returncode:
            raise BuildFailed(progress, [target.name for target in targets])
        made = json.loads(metadata.read_text())
    keys = ("containerimage.digest", "containerimage.config.digest")
    return {target.name: [made[target.name][key] for key in keys if key in made[target.name]] for target in targets}


def _definitions(targets: Sequence[BakeTarget], folder: Path) -> list[str]:
    (folder / "bake.json").write_text(bakefile.text(targets))
    if "--allow" in builders.bake_help():
        allowed = ["network.host"] * any(x.options.network == "host" for x in targets)
        allowed += ["ssh"] * any(x.options.ssh for x in targets)
        return ["--file=bake.json", *(f"--allow={each}" for each in allowed)]
    if networks := bakefile.networks(targets):
        (folder / "compose.yaml").write_text(networks)
    return [*["--file=compose.yaml"] * bool(networks), "--file=bake.json"]


def _cancel(process: subprocess.Popen[str]) -> None:
    """The `docker` command and its plugin are two processes, and the plugin must hear it to stop the steps."""
    try:
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=10)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        pass
