"""The `prune` command."""

import shutil
import time
from collections.abc import Iterator

import docker
import docker.errors

from imgtool import resources
from imgtool.engine import buildcache, client, containers
from imgtool.image import references
from imgtool.project import history

# A younger container may belong to a run that is going on.
_ABANDONED_AFTER = 3600


def prune(tagged_too: bool, keep_cache: bool, dry_run: bool) -> int:
    verb = "Would remove" if dry_run else "Removed"
    with client.connect() as api:
        for each in api.containers(all=True, filters={"label": containers.LABEL, "status": ["created", "exited"]}):
            if time.time() - each["Created"] > _ABANDONED_AFTER:
                if not dry_run:
                    api.remove_container(each["Id"], v=True)
                print(f"{verb} the container {each['Id'][:12]}.")
        for id, tags in _images(api, tagged_too):
            name = ", ".join(tags) or id.removeprefix("sha256:")[:12]
            refusal = None if dry_run else _remove(api, id, tags)
            print(f"Kept the image {name}: {refusal}" if refusal else f"{verb} the image {name}.")
        if not keep_cache:
            records = buildcache.own(api.df().get("BuildCache") or [])
            freed = sum(x["Size"] for x in records) if dry_run else buildcache.remove(api, [x["ID"] for x in records])
            print(f"{verb} {freed / 10**9:.1f} GB of build cache.")
    if not dry_run and not keep_cache:
        shutil.rmtree(resources.cache_folder("contexts"))
    return 0


def _images(api: docker.APIClient, tagged_too: bool) -> Iterator[tuple[str, list[str]]]:
    for id in dict.fromkeys(api.images(all=True, quiet=True)):
        if (given := history.recorded(id)) is not None:
            tags = [tag for tag in client.find_image(api, id).tags if "@" not in tag]
            # A tag that someone else gave it says that they want it.
            if not tags or (tagged_too and set(tags) <= set(map(references.familiar, given))):
                yield id, tags


def _remove(api: docker.APIClient, id: str, tags: list[str]) -> str | None:
    """Returns why not, such as that a container uses it."""
    try:
        for name in (*tags, id):
            api.remove_image(name)
    except docker.errors.NotFound:
        pass
    except docker.errors.APIError as error:
        return str(error.explanation)
    history.forget(id)
    return None
