"""A waived failure no longer blocks, and stays in the report as a warning with its reason."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from imgprobe import arch
from imgprobe.findings import Finding
from imgtool.plan.config import Waiver


def apply(findings: Iterable[Finding], waivers: Sequence[Waiver]) -> list[Finding]:
    return [_waived(finding, next((w for w in waivers if _covers(w, finding)), None)) for finding in findings]


def _covers(waiver: Waiver, finding: Finding) -> bool:
    return (
        waiver.id == finding.id
        and (waiver.arch is None or finding.arch in [gpu.arch for gpu in arch.parse(waiver.arch).gpus])
        and (waiver.subject in (None, finding.subject) or fnmatchcase(finding.subject, waiver.subject or ""))
    )


def _waived(finding: Finding, waiver: Waiver | None) -> Finding:
    if not waiver or finding.status not in ("fail", "warn"):
        return finding
    evidence = {**finding.evidence, "waived": waiver.reason, "waived_status": finding.status}
    return replace(finding, status="warn", message=f"{finding.message} Waived: {waiver.reason}", evidence=evidence)
