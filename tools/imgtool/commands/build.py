"""`imgtool build`: reads the options of a build, whose steps are in build/build.py."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from imgprobe.errors import BadInput
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgtool import console, process
from imgtool.build import BuildOptions, reports
from imgtool.build.build import build_cells
from imgtool.commands import flags
from imgtool.console import conclude_each
from imgtool.engine import buildx, image_builder
from imgtool.engine.daemon import connect
from imgtool.project import cells


def build(
    context: typer.Context,
    folder: flags.Folder = Path(),
    stack: flags.Stack = None,
    arch: flags.Arch = None,
    tag: flags.Tag = None,
    platform: flags.Platform = None,
    base: flags.Base = None,
    ptxas_mode: flags.Mode = None,
    compression: Annotated[
        str | None,
        typer.Option(
            envvar="IMGTOOL_COMPRESSION", metavar="<zstd|gzip>", help="How layers are compressed (default: zstd)."
        ),
    ] = None,
    ca_bundle: flags.CaBundle = None,
    network: flags.Network = None,
    min_free_gb: Annotated[
        float | None,
        typer.Option(
            envvar="IMGTOOL_MIN_FREE_GB", min=0, metavar="GB", help="Free disk space to require (default: an estimate)."
        ),
    ] = None,
    only: flags.Only = None,
    every: Annotated[bool, typer.Option("--all", help="Build every cell of the matrix.")] = False,
    builder: Annotated[
        list[str] | None,
        typer.Option(
            envvar="IMGTOOL_BUILDER", metavar="[PLATFORM=]NAME", help="A buildx builder (default: Docker's own)."
        ),
    ] = None,
    cache_from: flags.CacheFrom = None,
    cache_to: flags.CacheTo = None,
    branch: flags.Branch = None,
    push: Annotated[bool, typer.Option("--push", help="Publish what passed, with provenance and an SBOM.")] = False,
    sbom: Annotated[
        Path | None, typer.Option(file_okay=False, metavar="DIR", help="Write a CycloneDX SBOM of each image here.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write what passed as a .sqsh or .sif file.")
    ] = None,
    pull: Annotated[bool, typer.Option("--pull", help="Ask the registry whether the base has changed.")] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(envvar="IMGTOOL_JOBS", min=1, metavar="N", help="Install at most N layers of wheels at once."),
    ] = None,
    no_pack: Annotated[
        bool, typer.Option("--no-pack", envvar="IMGTOOL_NO_PACK", help="Have BuildKit install the wheels.")
    ] = False,
    wheels: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, metavar="DIR", help="Use what matches from `imgtool wheels`."),
    ] = None,
    debug: Annotated[bool, typer.Option("--debug", help="If a step fails, open a shell in it.")] = False,
    no_verify: flags.NoVerify = False,
    reverify: Annotated[bool, typer.Option("--reverify", help="Verify even an image that passed before.")] = False,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    if only and every:
        raise BadInput("--only and --all cannot be used together.", "Give one of them.")
    if push and no_verify:
        raise BadInput("--push publishes only what was verified.", "Leave out --no-verify, or use `docker push`.")
    if debug and builder:
        raise BadInput("--debug opens a shell in the Docker daemon that builds.", "Leave out --builder.")
    options = BuildOptions(
        network=network,
        caches=flags.caches(folder, cache_from, cache_to, branch),
        builders=buildx.parse_builders(builder or ()),
        min_free_gb=min_free_gb,
        verify=not no_verify,
        reverify=reverify,
        timeout=timeout,
        push=push,
        sbom_folder=sbom,
        pull=pull,
        no_cache=no_cache,
        export=export,
        jobs=jobs,
        pack=not no_pack,
        debug=debug,
        wheels=wheels,
    )
    project = flags.project_options(context, folder, ca_bundle)
    # A line about progress would land in the middle of the shell of --debug.
    with contextlib.nullcontext() if debug else console.heartbeat(), process.threads(1) as background:
        # Asking takes a tenth of a build in which nothing has changed.
        client = background.submit(image_builder)
        chosen = cells.of_matrix(project, only or ()) if only or every else cells.plain(project)
        with connect() as daemon:
            builds = build_cells(cells.for_machine(chosen, daemon.machine()), options, daemon, client.result())
    return conclude_each(reports(builds), as_json)
