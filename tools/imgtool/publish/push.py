"""Pushes a cell's verified images under its tag. The tag moves last, and only to those very digests."""

from collections.abc import Sequence
from typing import NamedTuple

from imgprobe.errors import ToolError
from imgprobe.findings import Finding
from imgtool.config import references
from imgtool.config.platforms import Platform
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image
from imgtool.publish.tag import tag_lock
from imgtool.registry.registry import Registry

GB = 10**9
LARGE_LAYER_REMEDY = "Split what goes into that layer, or raise `max-layer-gb` if the registry allows."


class Upload(NamedTuple):
    platform: Platform
    daemon: Daemon
    image: Image
    pushed_digest: str | None
    """It is set if the builder has already pushed the image by digest."""


def push(remote: Registry, tag: str, uploads: Sequence[Upload]) -> Finding:
    repository = references.repository(tag)
    note(f"Publishing {tag}.")
    try:
        if len(uploads) == 1 and not uploads[0].pushed_digest:
            digest = _push_as(remote, uploads[0], tag)
            digests = [digest]
        else:
            digests = [upload.pushed_digest or _push_for_index(remote, upload, repository) for upload in uploads]
            digest = remote.name(tag, [f"{repository}@{each}" for each in digests])
    except ToolError as error:
        message = f"{tag} was not published. {error.cause}"
        return Finding("check.push", "fail", None, "read", tag, message, error.next_step)
    evidence = {
        "tag": tag,
        "digest": digest,
        "reference": f"{repository}@{digest}",
        "platforms": {upload.platform.docker: each for upload, each in zip(uploads, digests, strict=True)},
    }
    return Finding("check.push", "pass", None, "read", tag, f"It is published as {digest}.", None, evidence)


def require_small_layers(remote: Registry, tag: str, upload: Upload, limit_gb: float) -> None:
    if upload.pushed_digest:
        largest = max(remote.layer_sizes(f"{references.repository(tag)}@{upload.pushed_digest}"))
    else:
        largest = upload.daemon.largest_layer(upload.image, int(limit_gb * GB))
    if largest > limit_gb * GB:
        cause = f"{tag} was not published. It has a layer of {largest / GB:.3g} GB, and the limit is {limit_gb:g} GB."
        raise ToolError(cause, LARGE_LAYER_REMEDY)


def _push_for_index(remote: Registry, upload: Upload, repository: str) -> str:
    """Docker pushes only what has a tag, so each image of an index gets one that can name nothing else."""
    tag = f"{repository}:imgtool-{upload.image.id.removeprefix('sha256:')[:12]}"
    try:
        return _push_as(remote, upload, tag)
    finally:
        upload.daemon.untag(tag)


def _push_as(remote: Registry, upload: Upload, tag: str) -> str:
    daemon = upload.daemon
    with tag_lock(tag):
        daemon.tag(upload.image, tag)
        digest = remote.push(tag, daemon.context)
    if digest not in daemon.find_image(upload.image.id).digests:
        raise ToolError(f"The local tag {tag} was moved to {digest} during the push.", "Build and push again.")
    return digest
