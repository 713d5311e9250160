"""The `prune` command."""

from typing import Annotated

import typer

from imgtool.commands.options import Verbose


def prune(
    every: Annotated[bool, typer.Option("--all", help="Also remove tagged images, and each folder's last.")] = False,
    keep_cache: Annotated[bool, typer.Option("--keep-cache", help="Leave the build cache and venv copies.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    verbose: Verbose = False,
) -> int:
    """Remove imgtool's replaced images, leftover containers and build cache, and nothing else."""
    from imgtool.commands import cleanup

    return cleanup.prune(every, keep_cache, dry_run)
