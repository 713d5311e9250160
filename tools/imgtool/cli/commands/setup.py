"""The commands that look after a config or a machine."""

from pathlib import Path
from typing import Annotated

import typer

from imgtool.cli.options import (
    Arch,
    Folder,
    Json,
    Stack,
    project_flags,
    run,
)


def init(
    folder: Folder = Path(),
    stack: Stack = None,
    arch: Arch = None,
    # Not from IMGTOOL_BASE, which describes this machine, and would end up in a file that others share.
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="The base image (default: debian:13-slim).")] = None,
) -> None:
    """Write an imgtool.toml, from the folder's uv project or for a built-in stack."""
    from imgtool.cli import initialising

    run(lambda: initialising.init(project_flags(folder, stack=stack, arch=arch, base=base)))


def doctor(
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Fail unless containers get a GPU.")] = False,
    as_json: Json = False,
) -> None:
    """Check this machine: the engine, buildx, uv, the disk, and the way to its GPUs."""
    from imgtool.cli import examining

    run(lambda: examining.doctor(require_gpu, as_json))


def prune(
    every: Annotated[bool, typer.Option("--all", help="Also images that still bear imgtool's tags.")] = False,
    keep_cache: Annotated[bool, typer.Option("--keep-cache", help="Leave the build cache.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove imgtool's untagged images, leftover containers and build cache, and nothing else."""
    from imgtool.cli import pruning

    run(lambda: pruning.prune(every, keep_cache, dry_run))


def schema() -> None:
    """Print the config's JSON schema."""
    import json

    from imgtool.config.schema import Config

    print(json.dumps(Config.model_json_schema(), indent=2))
