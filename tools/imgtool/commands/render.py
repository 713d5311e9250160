"""`imgtool render`: writes a context that plain `docker buildx build` builds."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from imgprobe.report.grouping import abridged
from imgtool.access import logins
from imgtool.build import planning
from imgtool.commands import flags
from imgtool.console import note
from imgtool.context import check_size, dockerignore, write
from imgtool.engine import bakefile
from imgtool.project import cells
from imgtool.project.resolve import resolve


def render(
    context: typer.Context,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Where to write the context.")],
    folder: flags.Folder = Path(),
    stack: flags.Stack = None,
    arch: flags.Arch = None,
    platform: flags.Platform = None,
    base: flags.Base = None,
    ptxas_mode: flags.Mode = None,
    ca_bundle: flags.CaBundle = None,
    network: flags.Network = None,
    verbose: flags.Verbose = False,
) -> int:
    project, wanted = cells.load(flags.project_options(context, folder, ca_bundle))
    chosen = cells.platforms_of(project.config)[0]
    cross = cells.is_foreign(chosen)
    plan, files, absent = planning.context_of(project, wanted, resolve(project, chosen), cross)
    for finding in check_size(project.folder, files):
        note(f"{finding.message} {finding.remedy}")
    if (output / dockerignore.NAME).exists():
        # Docker prefers this file. The folder's own is for the user's files, and would hide parts of the context.
        files[f"Dockerfile{dockerignore.NAME}"] = (b"", False)
    write(files, output)
    if absent:
        note(f"The context cannot be built yet. Check out these packages, and render it again: {abridged(absent, 8)}.")

    options = bakefile.Options(
        compression=project.config.compression,
        network=network,
        ca_bundle=project.access.ca_bundle,
        secrets=logins.secret_sources(project.folder, project.config),
        ssh=project.config.ssh,
        platform=chosen if cross or project.config.platforms else None,
    )
    arguments = bakefile.arguments(bakefile.BakeTarget("image", output, options))
    if project.access.netrc(plan.addresses):
        arguments.append("--secret=id=netrc,src=YOUR_NETRC")
    note(f"Wrote {output / 'Dockerfile'}, for {chosen.docker}. Build it with:")
    print(shlex.join(["docker", "buildx", "build", *arguments, str(output)]))
    return 0
