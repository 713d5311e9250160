"""Writes a context that plain `docker buildx build` builds."""

import shlex
from pathlib import Path

from imgprobe.report.grouping import abridged
from imgtool.access import secrets
from imgtool.build import planning
from imgtool.console import note
from imgtool.context import context, dockerignore, size_limit
from imgtool.engine import bakefile
from imgtool.project import project_options
from imgtool.project.project_options import ProjectOptions
from imgtool.project.resolve import resolve


def render(flags: ProjectOptions, output: Path, network: str | None) -> int:
    project, wanted = project_options.load(flags)
    platform = project_options.platforms_of(project.config)[0]
    cross = project_options.is_foreign(platform)
    plan, files, absent = planning.context_of(project, wanted, resolve(project, platform), cross)
    for finding in size_limit.check(project.folder, files):
        note(f"{finding.message} {finding.remedy}")
    if (output / dockerignore.NAME).exists():
        # Docker prefers this file. The folder's own is for the user's files, and would hide parts of the context.
        files[f"Dockerfile{dockerignore.NAME}"] = (b"", False)
    context.write(files, output)
    if absent:
        note(f"The context cannot be built yet. Check out these packages, and render it again: {abridged(absent, 8)}.")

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
