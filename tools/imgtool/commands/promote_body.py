"""Moves a registry's tag to a digest, if reports show that it passed on the required GPUs."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgprobe import arch, findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool.commands import promotion
from imgtool.config import config_file, references
from imgtool.config.schema import REFERENCE, Config
from imgtool.console import note
from imgtool.console.conclusion import conclude
from imgtool.plan import labels
from imgtool.registry.registry import Registry
from imgtool.registry.registry_errors import Absent, RegistryFailed


def promote(
    reference: str,
    tags: Sequence[str],
    paths: Sequence[Path],
    required: str | None,
    as_json: bool,
    accepted_commands: Sequence[str] = (),
    ca_bundle: Path | None = None,
) -> int:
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
    reference, remote = f"{references.repository(reference)}@{digest}", Registry(note, ca_bundle=ca_bundle)
    try:
        platforms = list(filter(None, remote.images(reference).values()))
    except Absent as error:
        raise BadInput(error.cause, error.next_step) from None
    wanted = wanted or arch.parse(",".join(each.get(labels.ARCH, "") for each in remote.labels(reference)))

    of_index = platforms if len(platforms) > 1 else ()
    found = list(promotion.judge(reference, reports, wanted.gpus, of_index, accepted_commands))
    if not findings.ok(found):
        return conclude(found, as_json)
    for tag in tags:
        remote.require_write_access(tag)
    return conclude([*found, *_move(remote, reference, list(dict.fromkeys(tags)))], as_json)


def _move(remote: Registry, reference: str, tags: Sequence[str]) -> Iterator[Finding]:
    """A registry moves one tag at a time, and may refuse a tag only as it is written."""
    for count, tag in enumerate(tags):
        try:
            digest = remote.name(tag, [reference])
        except RegistryFailed as error:
            moved, unmoved = tags[:count], tags[count:]
            if not moved:
                raise RegistryFailed(f"No tag was moved. {error.cause}", error.next_step) from None
            message = f"{error.cause.rstrip('.')}. Moved: {', '.join(moved)}. Not moved: {', '.join(unmoved)}."
            evidence = {"moved": moved, "not_moved": unmoved}
            yield Finding("check.push", "fail", None, "read", tag, message, error.next_step, evidence)
            return
        yield Finding(
            "check.push", "pass", None, "read", tag, f"It now names {digest}.", None, {"tag": tag, "digest": digest}
        )


def _read(path: Path) -> list[Finding]:
    text = config_file.read_text(path)
    try:
        found, whole = findings.from_json(text), json.loads(text)
        if whole.get("schema") != findings.SCHEMA:
            raise ValueError(f"its schema is {whole.get('schema')!r}, and this imgtool reads {findings.SCHEMA}")
        if whole.get("ok") is not findings.ok(found):
            raise ValueError("its `ok` disagrees with its findings, so it has been edited")
        return found
    except ValueError as error:
        cause = f"{path} is not a report: {error}."
        raise BadInput(cause, "Give --report the output of `imgtool verify --json`.") from None
