"""The `matrix` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from imgtool.commands.options import (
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
    Verbose,
    caches,
    project_options,
)


class Format(StrEnum):
    JSON = "json"
    GITHUB = "github"
    GITLAB = "gitlab"
    BAKE = "bake"


def matrix(
    context: typer.Context,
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
    verbose: Verbose = False,
) -> int:
    """List the matrix's cells and check each, for people, a CI system or bake."""
    from imgtool.commands import matrix_listing

    if as_json and format is None:
        format = Format.JSON
    stores = caches(folder, cache_from, cache_to, branch)
    listing = matrix_listing.ListingOptions(format, only or (), output, gitlab_include, network, stores)
    return matrix_listing.matrix(project_options(context, folder, ca_bundle), listing)
