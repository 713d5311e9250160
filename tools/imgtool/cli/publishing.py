"""Publishes a cell's verified images under its tag. The tag moves last, and only to those very digests."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from imgprobe.errors import BadInput, ToolError
from imgprobe.findings import Finding
from imgtool import resources
from imgtool.cli.cells import Cell
from imgtool.cli.placing import Place
from imgtool.config.platforms import Platform
from imgtool.console import note
from imgtool.engine import logins
from imgtool.engine.daemon import Image
from imgtool.image import references, registry
from imgtool.image.registry import Registry
from imgtool.plan import layers
from imgtool.plan.model import Plan

_GB = 10**9
_REMEDY = "Split what goes into that layer, or raise `max-layer-gb` if the registry allows."


@dataclass(frozen=True)
class Part:
    platform: Platform
    place: Place
    image: Image
    pushed: str | None
    """Its digest, if its builder has pushed it."""


def require_access(cells: Sequence[Cell]) -> None:
    """A missing login is better learnt of now than after the build."""
    if not all(cell.tag_was_chosen for cell in cells):
        raise BadInput("--push needs a tag that says where to.", "Give one with --tag, or in the config.")
    for tag in {references.registry(cell.tag): cell.tag for cell in cells}.values():
        try:
            Registry(note).manifest(tag)
        except registry.Absent:
            pass
        except registry.Refused as error:
            # Some registries refuse to speak of a repository that a first push would make.
            if not logins.has_login(tag):
                raise
            note(f"The push may fail. {error}")


def foreseen(cell: Cell, plan: Plan) -> list[Finding]:
    """A layer is about as large as its wheels, which are compressed too."""
    sizes = {x.name: sum(map(layers.size, {p for part in x.parts for p in part.packages})) for x in plan.layers}
    limit = cell.project.config.max_layer_gb
    said = "The layer {} holds {:.3g} GB of wheels, and the limit is {:g} GB. Nothing was built."
    return [
        Finding("check.push", "fail", None, "read", cell.tag, said.format(name, size / _GB, limit), _REMEDY)
        for name, size in sizes.items()
        if size > limit * _GB
    ]


def publish(cell: Cell, parts: Sequence[Part]) -> Finding:
    remote, repository = Registry(note), references.repository(cell.tag)
    note(f"Publishing {cell.tag}.")
    try:
        for part in parts:
            _require_small_layers(remote, cell, part)
        if len(parts) == 1 and not parts[0].pushed:
            digests = [digest := _push(remote, parts[0], cell.tag)]
        else:
            digests = [part.pushed or _stage(remote, part, repository) for part in parts]
            digest = remote.name(cell.tag, [f"{repository}@{each}" for each in digests])
    except ToolError as error:
        message = f"{cell.tag} was not published. {error.cause}"
        return Finding("check.push", "fail", None, "read", cell.tag, message, error.next_step)
    evidence = {
        "tag": cell.tag,
        "digest": digest,
        "reference": f"{repository}@{digest}",
        "platforms": {part.platform.docker: each for part, each in zip(parts, digests, strict=True)},
    }
    return Finding("check.push", "pass", None, "read", cell.tag, f"It is published as {digest}.", None, evidence)


def _require_small_layers(remote: Registry, cell: Cell, part: Part) -> None:
    limit = cell.project.config.max_layer_gb
    if part.pushed:
        largest = max(remote.layer_sizes(f"{references.repository(cell.tag)}@{part.pushed}"))
    else:
        largest = part.place.daemon.largest_layer(part.image, int(limit * _GB))
    if largest > limit * _GB:
        raise ToolError(f"It has a layer of {largest / _GB:.3g} GB, and the limit is {limit:g} GB.", _REMEDY)


def _stage(remote: Registry, part: Part, repository: str) -> str:
    """An engine pushes only what has a tag, so each part of an index gets one that can name nothing else."""
    tag = f"{repository}:imgtool-{part.image.id.removeprefix('sha256:')[:12]}"
    try:
        return _push(remote, part, tag)
    finally:
        part.place.daemon.untag(tag)


def _push(remote: Registry, part: Part, tag: str) -> str:
    daemon = part.place.daemon
    with holding(tag):
        daemon.tag(part.image, tag)
        digest = remote.push(tag, part.place.builder.context)
    if digest not in daemon.find_image(part.image.id).digests:
        raise ToolError(f"The engine's {tag} was changed during the push, to {digest}.", "Build again.")
    return digest


@contextlib.contextmanager
def holding(tag: str) -> Iterator[None]:
    """Keeps another build from moving the engine's tag while this one pushes it."""
    with (resources.cache_folder("tags") / hashlib.sha256(tag.encode()).hexdigest()[:16]).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
