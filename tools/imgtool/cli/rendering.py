"""The `render` command."""

import platform
import shlex
from pathlib import Path

from imgtool import render as renderer
from imgtool.cli import planning
from imgtool.engine import buildx
from imgtool.plan import platforms
from imgtool.project import context, indexes
from imgtool.report import note


def render(flags: planning.Flags, output: Path, network: str | None) -> int:
    settings, access = planning.settle(flags), indexes.access(flags.ca_bundle)
    plan = planning.plan(settings, platforms.of_machine(platform.machine()), access)
    context.write(renderer.render(plan), output)
    arguments = buildx.Options(network=network, ca_bundle=access.ca_bundle).arguments()
    if access.netrc(file.url for file in plan.downloads):
        arguments.append("--secret=id=netrc,src=YOUR_NETRC")
    note(f"Wrote {output / 'Dockerfile'}. Build it with:")
    print(shlex.join(["docker", "buildx", "build", *arguments, str(output)]))
    return 0
