"""Gives verified images their tag, in the Docker daemon and then in a registry, where it moves last."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from imgprobe import findings
from imgprobe.errors import ToolError
from imgprobe.findings import Finding
from imgtool import store
from imgtool.config import references
from imgtool.config.platforms import Platform
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image
from imgtool.registry import Registry
from imgtool.store import history

GB = 10**9
LARGE_LAYER_REMEDY = "Split what goes into that layer, or raise `max-layer-gb` if the registry allows."


def move_tag(daemon: Daemon, image: Image, tag: str, undoing: contextlib.ExitStack) -> None:
    """Move a local tag. Closing `undoing` moves it back."""
    with store.turn(tag):
        before = daemon.image(tag)
        daemon.tag(image, tag)
    undoing.callback(_move_back, daemon, image, tag, before)


def _move_back(daemon: Daemon, image: Image, tag: str, before: Image | None) -> None:
    with store.turn(tag):
        now = daemon.image(tag)
        # Another build may have moved it since.
        if now is None or now.id != image.id:
            return
        if before:
            daemon.tag(before, tag)
        else:
            daemon.untag(tag)


def tag_if_passed(daemon: Daemon, image: Image, tag: str, found: Sequence[Finding], verified: bool) -> Finding:
    if not findings.ok(found):
        return refusal(image, tag)
    with store.turn(tag):
        daemon.tag(image, tag)
    return tagged(image, tag, verified, "" if verified else "No probe ran in it.")


def refusal(image: Image, tag: str) -> Finding:
    short = _short_id(image)
    message = f"Image {short} failed, so {tag} was not moved."
    remedy = f"Fix the failures and try again. `imgtool shell {short}` opens it; `docker rmi {short}` removes it."
    evidence = {"image": image.id, "tag": None, "verified": False}
    return Finding("check.build", "fail", None, "read", tag, message, remedy, evidence)


def tagged(image: Image, tag: str, verified: bool, remark: str) -> Finding:
    """Record that imgtool gave the tag, and return the finding that says so."""
    history.record(image.id, tag)
    message = f"Image {_short_id(image)} is tagged {tag}. {remark}".rstrip()
    evidence = {"image": image.id, "tag": tag, "verified": verified}
    return Finding("check.build", "pass", None, "read", tag, message, None, evidence)


def _short_id(image: Image) -> str:
    return image.id.removeprefix("sha256:")[:12]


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
    # Another build must not move the daemon's tag while this one pushes it.
    with store.turn(tag):
        daemon.tag(upload.image, tag)
        digest = remote.push(tag, daemon.context)
    known, pushed = daemon.find_image(upload.image.id).digests, f"{references.repository(tag)}@{digest}"
    # Podman does not record what it has pushed, and knows an image by its config's digest.
    if digest not in known and remote.manifest(pushed)[1].get("config", {}).get("digest") not in known:
        raise ToolError(f"The local tag {tag} was moved to {digest} during the push.", "Build and push again.")
    return digest
