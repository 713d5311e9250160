"""Packed layers in the caches of --cache-from and --cache-to.

BuildKit writes the blobs there, with the rest of an image's cache. A list beside them says what each was made from.
A repository also has each pile of them as its ready image, since Docker pulls that faster than it loads the blobs.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from imgprobe import files
from imgprobe.errors import ToolError
from imgtool.config import references
from imgtool.engine.bakefile import CachePlace
from imgtool.layers import Order
from imgtool.layers.ready import OCI, Blob, Documents, Ready

_LIST = "layers"
_FILE = "imgtool-layers.json"
_INPUTS, _DIFF_ID = "imgtool.inputs", "imgtool.diff-id"
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Unusable(Exception):
    """A cache lacks a blob that it lists, or has other bytes for it."""


def for_stage(order: Order, stage: str) -> dict[str, list[str]]:
    """Return the bake options with which a lower stage is cached, beside the image's own cache."""
    key, places = f"{order.cache_key}.{stage}", order.caches.written_places
    for own, of_image in zip(places(key), places(order.cache_key), strict=True):
        if own.kind == "folder":
            # The stages have most layers in common. A folder that cannot be written is reported by BuildKit.
            with contextlib.suppress(OSError):
                Path(of_image.address, "blobs").mkdir(parents=True, exist_ok=True)
                Path(own.address).mkdir(exist_ok=True)
                Path(own.address, "blobs").symlink_to(f"../{Path(of_image.address).name}/blobs")
    return {"cache_from": order.caches.sources(key), "cache_to": order.caches.destinations(key)}


def listed(order: Order) -> dict[str, tuple[Blob, CachePlace]]:
    """Return the layers that the caches have, by their inputs. A cache that cannot be read has none."""
    found: dict[str, tuple[Blob, CachePlace]] = {}
    for place in _places(order, written=False):
        with contextlib.suppress(OSError, ToolError, ValueError, LookupError, TypeError):
            if place.kind == "folder":
                layers = json.loads(Path(place.address, _FILE).read_bytes())["layers"]
            else:
                layers = order.registry.manifest(place.address)[1]["layers"]
            for each in layers:
                notes = each["annotations"]
                blob = Blob(notes[_INPUTS], each["digest"], notes[_DIFF_ID], int(each["size"]))
                if all(_DIGEST.fullmatch(digest) for digest in (blob.digest, blob.diff_id)):
                    found.setdefault(blob.inputs, (blob, place))
    return found


def ready_images(order: Order) -> dict[str, str]:
    """Return a reference to each ready image that the caches have, by its name."""
    found: dict[str, str] = {}
    for place in (each for each in _places(order, written=False) if each.kind == "registry"):
        with contextlib.suppress(ToolError, LookupError, TypeError, AttributeError):
            for name, digest in order.registry.manifest(place.address)[1]["annotations"].items():
                if _DIGEST.fullmatch(digest):
                    found.setdefault(name, f"{references.repository(place.address)}@{digest}")
    return found


def content(order: Order, blob: Blob, place: CachePlace) -> Iterator[bytes]:
    digest, size = hashlib.sha256(), 0
    try:
        for chunk in _chunks(order, blob, place):
            if (size := size + len(chunk)) > blob.size:
                break
            digest.update(chunk)
            yield chunk
    except (OSError, ToolError) as error:
        raise Unusable(str(error)) from error
    if (f"sha256:{digest.hexdigest()}", size) != (blob.digest, blob.size):
        raise Unusable("It is damaged.")


def _chunks(order: Order, blob: Blob, place: CachePlace) -> Iterator[bytes]:
    if place.kind == "registry":
        yield from order.registry.blob(place.address, blob.digest)
        return
    with Path(place.address, "blobs", *blob.digest.split(":")).open("rb") as file:
        yield from iter(lambda: file.read(2**20), b"")


def forget(order: Order, blob: Blob) -> None:
    """BuildKit does not write a blob again if a file has its name."""
    for place in _places(order, written=True):
        if place.kind == "folder":
            with contextlib.suppress(OSError):
                Path(place.address, "blobs", *blob.digest.split(":")).unlink()


def write(order: Order, piles: Mapping[str, Ready]) -> None:
    """`piles` has the ready images by their stages."""
    blobs = dict.fromkeys(blob for image in piles.values() for blob in image.contents.blobs)
    kind = f"{OCI}layer.v1.tar+{order.target.options.compression}"
    layers = [
        {"mediaType": kind, "digest": x.digest, "size": x.size, "annotations": {_INPUTS: x.inputs, _DIFF_ID: x.diff_id}}
        for x in blobs
    ]
    for stage, image in piles.items():
        for place in order.caches.written_places(f"{order.cache_key}.{stage}"):
            if place.kind == "registry":
                order.registry.put_image(place.address, *image.contents.documents)
    for place in _places(order, written=True):
        if place.kind == "folder":
            files.write(Path(place.address, _FILE), json.dumps({"layers": layers}, indent=1))
        else:
            rootfs = {"type": "layers", "diff_ids": [each.diff_id for each in blobs]}
            config = {"os": "linux", "architecture": order.plan.platform.name, "rootfs": rootfs}
            ids = {image.name: image.id for image in piles.values()}
            listing = Documents.of(f"{OCI}manifest.v1+json", config, layers, annotations=ids)
            order.registry.put_image(place.address, *listing)


def _places(order: Order, written: bool) -> list[CachePlace]:
    """A folder has the list beside its blobs. A repository has it under a tag of its own."""
    places = order.caches.written_places if written else order.caches.read_places
    pairs = zip(places(order.cache_key), places(f"{order.cache_key}.{_LIST}"), strict=True)
    return [own if own.kind == "folder" else of_list for own, of_list in pairs]
