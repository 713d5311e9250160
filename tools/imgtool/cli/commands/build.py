"""The commands that go from a project towards an image."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe.errors import BadInput
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgtool.cli.options import (
    Arch,
    Base,
    Branch,
    CaBundle,
    CacheFrom,
    CacheTo,
    Driver,
    Folder,
    Json,
    Mode,
    Network,
    NoVerify,
    Only,
    Platform,
    Stack,
    Tag,
    Timeout,
    caches,
    project_flags,
    run,
)


def build(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    tag: Tag = None,
    platform: Platform = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    compression: Annotated[
        str | None, typer.Option(envvar="IMGTOOL_COMPRESSION", metavar="KIND", help="zstd (default) or gzip.")
    ] = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
    min_free_gb: Annotated[
        float | None,
        typer.Option(envvar="IMGTOOL_MIN_FREE_GB", min=0, metavar="GB", help="Disk to require (default: an estimate)."),
    ] = None,
    only: Only = None,
    every: Annotated[bool, typer.Option("--all", help="Every cell of the matrix, in one bake run.")] = False,
    builder: Annotated[
        list[str] | None,
        typer.Option(
            envvar="IMGTOOL_BUILDER", metavar="[PLATFORM=]NAME", help="A buildx builder (default: the engine's own)."
        ),
    ] = None,
    cache_from: CacheFrom = None,
    cache_to: CacheTo = None,
    branch: Branch = None,
    push: Annotated[bool, typer.Option("--push", help="Publish what passed, with provenance and an SBOM.")] = False,
    sbom: Annotated[
        Path | None, typer.Option(file_okay=False, metavar="DIR", help="Write a CycloneDX SBOM of each image here.")
    ] = None,
    no_verify: NoVerify = False,
    reverify: Annotated[bool, typer.Option("--reverify", help="Verify even an image that passed before.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Check the lock, build an image, verify it, and then tag or publish it."""
    from imgtool.cli import building, finishing

    flags = project_flags(
        folder,
        ca_bundle,
        stack=stack,
        arch=arch,
        tag=tag,
        platforms=platform,
        base=base,
        ptxas=ptxas_mode,
        compression=compression,
    )

    def command() -> int:
        if only and every:
            raise BadInput("--only and --all disagree.", "Give one of them.")
        finish = finishing.Finish(not no_verify, reverify, timeout, push, sbom)
        stores, cells = caches(folder, cache_from, cache_to, branch), [] if every else only or None
        return building.build(
            flags, building.Flags(network, min_free_gb, builder or (), stores, cells, finish), as_json
        )

    run(command)


def check(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    base: Base = None,
    driver: Driver = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    as_json: Json = False,
) -> None:
    """Say from the lock alone what cannot work on the targets."""
    from imgtool.cli import checking

    flags = project_flags(folder, ca_bundle, stack=stack, arch=arch, platforms=platform, base=base, ptxas=ptxas_mode)
    run(lambda: checking.check(flags, driver, as_json))


def render(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Where to write the context.")],
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    network: Network = None,
) -> None:
    """Write a context that plain `docker buildx build` builds."""
    from imgtool.cli import rendering

    flags = project_flags(folder, ca_bundle, stack=stack, arch=arch, platforms=platform, base=base, ptxas=ptxas_mode)
    run(lambda: rendering.render(flags, output, network))
