"""Which findings a waiver covers, and the waiver that would cover a failure."""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.findings import Finding

PATH = "/etc/imgtool/waivers.json"
WAIVABLE = "waivable"
"""The key of evidence on a failure that the config's waivers were tried on."""


@dataclass(frozen=True)
class WaiverRule:
    id: str
    reason: str
    arch: str | None = None
    subject: str | None = None

    @property
    def archs(self) -> list[str]:
        return [gpu.arch for gpu in arch.parse(self.arch).gpus] if self.arch else []

    def covers(self, finding: Finding) -> bool:
        if self.id != finding.id or (self.arch and finding.arch not in self.archs):
            return False
        if self.subject is None or self.subject in (finding.subject, finding.details.package or None):
            return True
        return fnmatchcase(finding.subject, self.subject)


def apply(findings: Iterable[Finding], waivers: Sequence[WaiverRule]) -> list[Finding]:
    """A waived failure no longer blocks, and stays in the report as a warning with its reason."""
    return [_waived(finding, next((each for each in waivers if each.covers(finding)), None)) for finding in findings]


def _waived(finding: Finding, waiver: WaiverRule | None) -> Finding:
    if not waiver or finding.status not in ("fail", "warn") or finding.details.waived:
        return finding
    evidence = {**finding.evidence, "waived": waiver.reason, "waived_status": finding.status}
    return replace(finding, status="warn", message=f"{finding.message} Waived: {waiver.reason}", evidence=evidence)


def to_json(waivers: Iterable[WaiverRule]) -> str:
    return json.dumps([asdict(waiver) for waiver in waivers])


def parse(text: str) -> list[WaiverRule]:
    try:
        return [WaiverRule(**each) for each in json.loads(text)]
    except (ValueError, TypeError) as error:
        raise BadInput(f"The waivers cannot be read: {error}.", "Render the build context again.") from error


def stored(path: Path = Path(PATH)) -> list[WaiverRule]:
    """Return the waivers that the image was built with."""
    return parse(path.read_text(encoding="utf-8", errors="replace")) if path.is_file() else []


def covering(failures: Sequence[Finding]) -> list[WaiverRule]:
    """Return waivers for these failures, each narrowed to one subject or package and to the targets that failed."""
    by_id: dict[str, list[Finding]] = {}
    for failure in failures:
        if failure.status == "fail" and failure.details.waivable:
            by_id.setdefault(failure.id, []).append(failure)
    waivers = []
    for id, group in by_id.items():
        subjects = list(dict.fromkeys(failure.subject for failure in group))
        package = group[0].details.package
        if len(subjects) > 1 and package and all(failure.details.package == package for failure in group):
            subjects = [package]
        archs = [failure.arch or "" for failure in group]
        targets = ",".join(dict.fromkeys(archs)) if all(archs) else None
        for subject in subjects:
            waivers.append(WaiverRule(id, "Say here why this is acceptable.", targets, _pattern(subject) or None))
    return waivers


def _pattern(subject: str) -> str:
    """Return a printable pattern for the subject. An installed file matches in any venv, and so in the image too."""
    pattern = re.sub(r"^.*/(site|dist)-packages/", "*/", glob.escape(subject))
    return "".join(character if character.isprintable() else "?" for character in pattern)


def to_toml(waiver: WaiverRule, table: str) -> list[str]:
    values = {"id": waiver.id, "subject": waiver.subject, "arch": waiver.arch, "reason": waiver.reason}
    # A JSON string of printable characters is also a TOML string.
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value]
    return [f"[[{table}]]", *lines]
