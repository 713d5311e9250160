"""The commands that a pipeline runs before and after its builds."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from imgtool.cli.options import (
    Arch,
    Base,
    Branch,
    CaBundle,
    CacheFrom,
    CacheTo,
    Folder,
    Json,
    Mode,
    Network,
    Only,
    Platform,
    Stack,
    Tag,
    caches,
    joined,
    project_flags,
    run,
)


class Format(StrEnum):
    JSON = "json"
    GITHUB = "github"
    GITLAB = "gitlab"
    BAKE = "bake"


def matrix(
    folder: Folder = Path(),
    format: Annotated[Format | None, typer.Option(help="Default: a table for people.")] = None,
    only: Only = None,
    stack: Stack = None,
    arch: Arch = None,
    tag: Tag = None,
    platform: Platform = None,
    base: Base = None,
    ptxas_mode: Mode = None,
    ca_bundle: CaBundle = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="For bake: where to write the contexts.")
    ] = None,
    network: Network = None,
    cache_from: CacheFrom = None,
    cache_to: CacheTo = None,
    branch: Branch = None,
    gitlab_include: Annotated[
        str | None, typer.Option(metavar="FILE", help="For gitlab: a file that defines .build, .verify and .promote.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the matrix's cells and check each, for people, a CI system or bake."""
    from imgtool.cli import listing

    flags = project_flags(
        folder, ca_bundle, stack=stack, arch=arch, tag=tag, platforms=platform, base=base, ptxas=ptxas_mode
    )

    def command() -> int:
        chosen, stores = format or (Format.JSON if as_json else None), caches(folder, cache_from, cache_to, branch)
        return listing.matrix(flags, listing.Flags(chosen, only or (), output, gitlab_include, network, stores))

    run(command)


def promote(
    image: Annotated[str, typer.Argument(metavar="REPOSITORY@DIGEST")],
    tag: Annotated[list[str], typer.Option("--tag", "-t", metavar="NAME", help="The tag to move.")],
    report: Annotated[list[Path], typer.Option(metavar="FILE", help="What `verify --json` printed on a GPU.")],
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="The GPUs that it must have run on (default: all that it is built for)."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Tag a published digest, if reports show that it passed on the required GPUs."""
    from imgtool.cli import promoting

    run(lambda: promoting.promote(image, tag, report, joined(arch), as_json))
