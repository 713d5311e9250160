"""The `render` command."""

import shlex
from pathlib import Path

from imgtool.cli import planning
from imgtool.config import secrets
from imgtool.console import note
from imgtool.engine import bakefile
from imgtool.project import context
from imgtool.project.resolve import resolve


def render(flags: planning.Flags, output: Path, network: str | None) -> int:
    project, wanted = planning.load(flags)
    platform = planning.platforms_of(project.config)[0]
    cross = planning.is_foreign(platform)
    plan, files, absent = planning.context_of(project, wanted, resolve(project, platform), cross)
    context.write(files, output)
    if absent:
        note(f"The context cannot be built until these are checked out, and it is rendered again: {', '.join(absent)}.")

    options = bakefile.Options(
        compression=project.config.compression,
        network=network,
        ca_bundle=project.access.ca_bundle,
        secrets=secrets.sources(project.folder, project.config),
        ssh=project.config.ssh,
        platform=platform if cross or project.config.platforms else None,
    )
    arguments = bakefile.arguments(bakefile.BakeTarget("image", output, options))
    if project.access.netrc(plan.addresses):
        arguments.append("--secret=id=netrc,src=YOUR_NETRC")
    note(f"Wrote {output / 'Dockerfile'}, for {platform.docker}. Build it with:")
    print(shlex.join(["docker", "buildx", "build", *arguments, str(output)]))
    return 0
