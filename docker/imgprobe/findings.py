"""The one result type of every command, and its JSON form."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, get_args

from imgprobe import masking
from imgprobe.evidence import Evidence

SCHEMA = 1

Status = Literal["pass", "warn", "fail", "skip"]
Level = Literal["read", "compiled", "ran-on-cpu", "simulated", "ran-on-gpu"]


@dataclass(frozen=True)
class Finding:
    id: str
    status: Status
    arch: str | None
    level: Level
    subject: str
    message: str
    remedy: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.status == "fail" and not self.remedy:
            raise ValueError(f"the failure {self.id} has no remedy")

    @property
    def details(self) -> Evidence:
        """The evidence with types, which is how code reads it."""
        return Evidence(self.evidence)

    @property
    def probe(self) -> str:
        return self.id.partition(".")[0]


def ok(findings: Iterable[Finding]) -> bool:
    return all(finding.status != "fail" for finding in findings)


def masked(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings as they may be shown or written, whoever made them."""
    hide = masking.masker(os.environ)

    def within(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: within(each, str(key)) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [within(each) for each in value]
        if not isinstance(value, str):
            return value
        return masking.MASK if name.isupper() and masking.is_secret(name, value) else hide(value)

    # Promotion reads an image's name and digests back from a report, and these hold no secret.
    return [
        each
        if each.id == "check.image"
        else replace(each, **within({key: getattr(each, key) for key in ("subject", "message", "remedy", "evidence")}))
        for each in findings
    ]


def to_json(findings: Sequence[Finding]) -> str:
    report = {"schema": SCHEMA, "ok": ok(findings), "findings": [asdict(finding) for finding in findings]}
    return json.dumps(report, indent=2, allow_nan=False)


def from_json(text: str | bytes) -> list[Finding]:
    """Read a report, ignoring keys that a later release added. Raises ValueError if it is not one."""
    names = {each.name for each in fields(Finding)}
    try:
        found = [Finding(**{k: v for k, v in item.items() if k in names}) for item in json.loads(text)["findings"]]
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it has no list of whole findings ({error!r})") from error
    for number, finding in enumerate(found, 1):
        if name := _malformed_field(finding):
            raise ValueError(f"the `{name}` of finding {number} is malformed")
    return found


def _malformed_field(finding: Finding) -> str | None:
    valid = {name: isinstance(getattr(finding, name), str) for name in ("id", "level", "subject", "message")}
    valid.update({name: isinstance(getattr(finding, name), str | None) for name in ("arch", "remedy")})
    valid.update(status=finding.status in get_args(Status), evidence=isinstance(finding.evidence, dict))
    if finding.id == "check.image" and valid["evidence"]:
        # Promotion trusts these, so a wrong type must not read as absent, as it does in other evidence.
        valid["evidence.digests"] = isinstance(finding.evidence.get("digests", []), list)
    return next((name for name, is_valid in valid.items() if not is_valid), None)
