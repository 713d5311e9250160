"""`imgtool prune`: removes the images, containers, volumes and build cache that imgtool made."""

import shutil
from collections.abc import Iterator
from typing import Annotated

import typer

from imgtool import context, store
from imgtool.commands import flags
from imgtool.config import references
from imgtool.engine.daemon import VENV_VOLUME, Daemon, connect
from imgtool.layers import ready
from imgtool.store import history

# A younger container may belong to a run that is going on.
_ABANDONED_AFTER = 3600


def prune(
    every: Annotated[bool, typer.Option("--all", help="Also remove tagged images, and each folder's last.")] = False,
    keep_cache: Annotated[bool, typer.Option("--keep-cache", help="Leave the build cache and venv copies.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    verb = "Would remove" if dry_run else "Removed"
    with connect() as daemon:
        for container in daemon.leftover_containers(_ABANDONED_AFTER):
            if not dry_run:
                daemon.end_container(container)
            print(f"{verb} the container {container[:12]}.")
        for id, tags in _images(daemon, every):
            name = ", ".join(tags) or id.removeprefix("sha256:")[:12]
            if not dry_run:
                if refusal := daemon.remove_image(id, tags):
                    print(f"Kept the image {name}: {refusal}")
                    continue
                history.forget(id)
            print(f"{verb} the image {name}.")
        if not keep_cache:
            for name in daemon.volumes(VENV_VOLUME):
                if dry_run or daemon.remove_volume(name):
                    print(f"{verb} the volume {name}.")
            if names := daemon.names_in(ready.REPOSITORY):
                for name in () if dry_run else names:
                    ready.ReadyImages(daemon).remove(name)
                print(f"{verb} the packed layers, which are in {len(names)} images of {ready.REPOSITORY}.")
            sizes = daemon.own_build_cache()
            freed = sum(sizes.values()) if dry_run else daemon.remove_build_cache(sizes)
            print(f"{verb} {freed / 10**9:.1f} GB of build cache.")
    if not dry_run and not keep_cache:
        for folder in store.cache_folder("contexts").iterdir():
            # The cache folder may be one that has the user's files too.
            if not folder.is_symlink() and any(folder.glob(f"*/{context.LISTING}")):
                shutil.rmtree(folder)
    return 0


def _images(daemon: Daemon, tagged_too: bool) -> Iterator[tuple[str, list[str]]]:
    # Two checkouts of a project share a tag, so the image that one of them runs may have none.
    in_use = set() if tagged_too else history.last_built_anywhere()
    for id in daemon.image_ids():
        if id not in in_use and (given := history.recorded(id)) is not None:
            tags = [tag for tag in daemon.find_image(id).tags if "@" not in tag]
            # A tag that someone else gave it says that they want it.
            if not tags or (tagged_too and set(tags) <= set(map(references.familiar, given))):
                yield id, tags
