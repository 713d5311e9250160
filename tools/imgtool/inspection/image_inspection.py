"""Describes an image that Docker has, or compares two."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

from imgprobe import __version__, arch, gpus
from imgprobe.audit.contents import Contents
from imgprobe.errors import BadInput
from imgtool.console import heartbeat, note
from imgtool.engine.daemon import Daemon, HistoryLayer, Image, connect
from imgtool.inspection import description, differences, presentation
from imgtool.inspection.description import Description
from imgtool.registry import pull
from imgtool.store import history


def inspect(name: str | None, folder: Path, targets: str | None, everything: bool, as_json: bool) -> int:
    _validate(targets)
    with connect() as daemon:
        described = _describe(daemon, pull.find_or_pull(daemon, history.image_or_last_built(name, folder), note))
    if as_json:
        print(json.dumps(described.as_json(), indent=2))
    else:
        gpus = description.targets(targets, described)
        print(presentation.plain(presentation.of_description(described, gpus, everything)))
    return 0


def diff(old_name: str, new_name: str, targets: str | None, as_markdown: bool, as_json: bool) -> int:
    if as_markdown and as_json:
        raise BadInput("--markdown and --json cannot be used together.", "Give one of them.")
    _validate(targets)
    with connect() as daemon:
        images = [pull.find_or_pull(daemon, name, note) for name in (old_name, new_name)]
        old, new = (_describe(daemon, image) for image in images)
        found = differences.compare(old, new, description.targets(targets, old, new), _to_pull(daemon, *images))
    if as_json:
        print(json.dumps({"schema": description.SCHEMA, **asdict(found)}, indent=2))
    else:
        show = presentation.markdown if as_markdown else presentation.plain
        print(show(presentation.of_comparison(found)))
    return 0


def _validate(targets: str | None) -> None:
    if targets is not None:
        arch.parse(targets)


def _describe(daemon: Daemon, image: Image) -> Description:
    def read() -> object:
        from imgtool.launchers import image_contents

        note(f"Reading the files of {image.title}.")
        return asdict(image_contents.read(daemon, image, note))

    # Another release may know other GPUs.
    release = hashlib.sha256(repr((__version__, list(gpus.BY_ARCH))).encode()).hexdigest()[:8]
    contents = Contents.of_json(history.remembered(image.id, f"contents-{release}", read))

    def masked_layers() -> object:
        raw = Description(image, daemon.layers(image), contents, ())
        return [asdict(replace(each, created_by=raw.masked(each.created_by))) for each in raw.layers]

    layers = history.remembered(image.id, "layers", masked_layers)
    return Description(image, [HistoryLayer(**each) for each in layers], contents, history.latest_findings(image.id))


def _to_pull(daemon: Daemon, old: Image, new: Image) -> list[int]:
    """Return the size of each layer that only the new image has."""
    if set(new.layer_ids) <= set(old.layer_ids):
        return []

    def measure() -> object:
        note(f"Measuring the layers of {new.title}.")
        with heartbeat.beating(), heartbeat.doing("reading it from Docker."):
            return daemon.stored_sizes(new)

    sizes = dict(zip(new.layer_ids, history.remembered(new.id, "stored-sizes", measure), strict=True))
    return [size for layer, size in sizes.items() if layer not in old.layer_ids]
