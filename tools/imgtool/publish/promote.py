"""Moves a registry's tag to a digest, if reports show that it passed on the required GPUs."""

import re
from collections.abc import Sequence
from pathlib import Path

from imgprobe import arch, findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool.check import promotion
from imgtool.config import config_file
from imgtool.config.schema import REFERENCE, Config
from imgtool.console import note
from imgtool.console.conclusion import conclude
from imgtool.engine.buildx import Buildx
from imgtool.image import labels, references, registry


def promote(reference: str, tags: Sequence[str], paths: Sequence[Path], required: str | None, as_json: bool) -> int:
    if not re.fullmatch(REFERENCE + "@sha256:[0-9a-f]{64}", reference):
        raise BadInput(
            f"{reference!r} is not REPOSITORY@sha256:DIGEST.",
            "A tag could have moved since it was verified. `build --push` reports the digest, in check.push.",
        )
    for tag in tags:
        config_file.with_flags(Config(), {"tag": tag})
    wanted = None if required is None else arch.parse(required)
    reports = {str(path): _read(path) for path in paths}
    digest = reference.rpartition("@")[2]
    reference, remote = f"{references.repository(reference)}@{digest}", registry.Registry(note)
    Buildx()  # Reading a registry needs the plugin, so say now if it is missing.
    try:
        platforms = list(filter(None, remote.images(reference).values()))
    except registry.Absent as error:
        raise BadInput(error.cause, error.next_step) from None
    wanted = wanted or arch.parse(",".join(each.get(labels.ARCH, "") for each in remote.labels(reference)))

    found = list(promotion.judge(reference, reports, wanted.gpus, platforms if len(platforms) > 1 else ()))
    if not findings.ok(found):
        return conclude(found, as_json)
    for tag in tags:
        evidence = {"tag": tag, "digest": remote.name(tag, [reference])}
        found.append(Finding("check.push", "pass", None, "read", tag, f"It now names {digest}.", None, evidence))
    return conclude(found, as_json)


def _read(path: Path) -> list[Finding]:
    try:
        return findings.from_json(config_file.read_text(path))
    except ValueError as error:
        cause = f"{path} is not a report: {error}."
        raise BadInput(cause, "Give --report the output of `imgtool verify --json`.") from None
