"""The commands that go from a project towards an image."""

from pathlib import Path
from typing import Annotated

import typer

from imgprobe.probes import DEFAULT_TIMEOUT
from imgtool.cli.options import (
    Arch,
    Base,
    CaBundle,
    Driver,
    Folder,
    Json,
    Mode,
    Network,
    NoVerify,
    Platform,
    Stack,
    Tag,
    Timeout,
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
    no_verify: NoVerify = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    as_json: Json = False,
) -> None:
    """Check the lock, build an image, verify it, and then tag it."""
    from imgtool.cli import building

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
    run(lambda: building.build(flags, building.Flags(network, min_free_gb, not no_verify, timeout), as_json))


def check(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    platform: Platform = None,
    driver: Driver = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    as_json: Json = False,
) -> None:
    """Say from the lock alone what cannot work on the targets."""
    from imgtool.cli import checking

    flags = project_flags(folder, ca_bundle, stack=stack, arch=arch, platforms=platform, ptxas=ptxas_mode)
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
