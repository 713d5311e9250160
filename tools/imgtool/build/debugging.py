"""Opens a shell where a build step failed: in its stage as it was before the step, with the files that it mounts."""

import difflib
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from imgtool.console import note
from imgtool.engine.bakefile import PROXIES, BakeTarget, Options
from imgtool.engine.buildlog import BuildStep
from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers import user_container
from imgtool.launchers.user_container import ContainerSettings, Mount
from imgtool.layers import ready, with_options
from imgtool.render import stages

_STAGE = "imgtool-debug"
_SCRIPT = "/usr/local/bin/failed-step"
_SECRETS = "/run/secrets"


def stage_before(dockerfile: str, step: BuildStep) -> tuple[list[str], str] | None:
    """Return the lines of a stage that stops before the step, and the step's command. None if it is no RUN step."""
    stage = stages.parse(dockerfile).get(step.stage or "")
    runs = {
        " ".join(line.split()): at for at, line in enumerate(stage.lines if stage else ()) if line.startswith("RUN ")
    }
    title = " ".join(step.title.partition("] ")[2].split())
    if not (stage and runs and title.startswith("RUN ")):
        return None
    # BuildKit's title has the values of variables in place of their names.
    at = runs[title if title in runs else difflib.get_close_matches(title, runs, 1, 0)[0]]
    flags, command = re.findall(r"RUN +((?:--\S+ +)*)(.*)", stage.lines[at], re.DOTALL)[0]
    lines = [re.sub(r"( AS \S+)?$", f" AS {_STAGE}", stage.lines[0], count=1), *stage.lines[1:at]]
    for fields in re.findall(r"--mount=type=bind,(\S+)", flags):
        mount = dict(each.partition("=")[::2] for each in fields.split(","))
        origin = f"--from={mount['from']} " if "from" in mount else ""
        lines.append(f"COPY {origin}{mount.get('source', '.')} {mount['target']}")
    if caches := re.findall(r"--mount=type=cache,\S*target=([^,\s]+)", flags):
        lines.append(f"RUN mkdir -p {' '.join(caches)}")
    return [*lines, f"COPY --chmod=755 {_STAGE} {_SCRIPT}"], command


def open_shell(
    target: BakeTarget, step: BuildStep, daemon: Daemon, bake: Callable[[Sequence[BakeTarget]], object]
) -> None:
    dockerfile = target.context / "Dockerfile"
    text = dockerfile.read_text("utf-8")
    if not (found := stage_before(text, step)):
        note("What failed is not a command of the Dockerfile, so --debug has no shell to open.")
        return
    lines, command = found
    (target.context / _STAGE).write_text(f"#!/bin/sh\nexec /bin/sh -c {shlex.quote(command)}\n", "utf-8")
    dockerfile.write_text("\n".join([text, *lines, ""]), "utf-8")
    name = ready.name_of("debug")
    plain = {"cache_to": (), "provenance": False, "repository": None, "no_cache": False, "folder": None}
    try:
        bake([with_options(target, stage=_STAGE, tags=[name], **plain)])
        if image := daemon.image(name):
            note("This shell has the failed step's files and environment. `failed-step` runs its command again.")
            with tempfile.TemporaryDirectory(prefix="imgtool-") as folder:
                settings = _as_in_a_compile(_settings(target.options, Path(folder)), command, image)
                user_container.run(daemon, image, replace(settings, user=image.user or "0"), [], user_container.SHELL)
    finally:
        daemon.untag(name)


def _settings(options: Options, folder: Path) -> ContainerSettings:
    """The secrets are mounted as in the build, from a folder that only this user can enter."""
    sources = {**({"ca": options.ca_bundle} if options.ca_bundle else {}), **options.secrets}
    for name, source in sources.items():
        (folder / name).write_bytes(source.read_bytes() if isinstance(source, Path) else os.environb[source.encode()])
    (folder / "netrc").write_text(options.netrc, "utf-8")
    proxies = {name: os.environ[name] for name in PROXIES if os.environ.get(name)}
    return ContainerSettings("0", proxies, [Mount(folder, _SECRETS, read_only=True)], options.network)


def _as_in_a_compile(settings: ContainerSettings, command: str, image: Image) -> ContainerSettings:
    """build_wheel.py itself enters the package's folder, and puts its Python and nvcc on PATH."""
    if "/tools/build_wheel.py " not in command:
        return settings
    words = shlex.split(command, comments=True)
    at = words.index("/tools/build_wheel.py")
    path = f"{os.path.dirname(words[at - 1])}:/usr/local/cuda/bin:{image.env['PATH']}"
    return replace(settings, env={**settings.env, "PATH": path}, workdir=words[at + 1])
