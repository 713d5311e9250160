"""Settles the audit's findings by what the `imports` probe saw. Running beats reading."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from imgprobe.findings import Finding, Status

# The key under which an `imports` finding carries its Observation this far. No report has it.
OBSERVED = "observed"
UNSETTLED = " Only running the package can tell whether that matters, and `imgtool verify` does that."
_LINKING = ("audit.libraries", "audit.symbols", "audit.glibc")


@dataclass(frozen=True)
class Observation:
    """What happened when one package was imported."""

    site: str
    packages: list[str]
    """The packages that make up its modules."""
    used: bool
    """It is a direct dependency, or importing one imports it."""
    imported: bool
    loaded: list[str]
    refused: dict[str, str]
    """The libraries that it tried to load and could not, with the loader's reason."""


@dataclass(frozen=True)
class _Import:
    finding: Finding
    seen: Observation


def settle(findings: Sequence[Finding]) -> list[Finding]:
    imports = [_Import(f, Observation(**f.evidence.pop(OBSERVED))) for f in findings if OBSERVED in f.evidence]
    loaded = {path for each in imports for path in each.seen.loaded}
    refused = {path for each in imports for path in each.seen.refused}
    settled = []
    for finding in findings:
        if finding.probe == "audit" and finding.status in ("warn", "fail"):
            files = set(map(os.path.realpath, finding.details.files or [finding.subject]))
            finding = replace(finding, message=finding.message.replace(UNSETTLED, ""))
            own = _import_of(finding, imports)
            if finding.details.side_module and _has_own_passing_step(finding, findings):
                finding = _changed(finding, "skip", "It serves an opt-in feature, and the package imports without it.")
            elif finding.id in _LINKING:
                finding = _linking(finding, own, files <= loaded, not files.isdisjoint(refused))
            elif finding.id == "audit.device-code":
                finding = _device_code(finding, own, files <= loaded, loaded)
        settled.append(finding)
    return settled


def _import_of(finding: Finding, imports: Sequence[_Import]) -> _Import | None:
    """The import of the package that the finding's file belongs to, in the same venv."""
    for each in imports:
        in_site = finding.subject.startswith(os.path.realpath(each.seen.site) + "/")
        if in_site and finding.details.package in each.seen.packages:
            return each
    return None


def _has_own_passing_step(finding: Finding, findings: Sequence[Finding]) -> bool:
    """torch and Transformer Engine are imported by steps of their own, such as `imports.torch`, with no Observation."""
    steps = (each for each in findings if each.id == f"imports.{finding.details.package}" and each.status == "pass")
    return any(finding.subject.startswith(os.path.realpath(step.subject) + "/") for step in steps)


def _changed(finding: Finding, status: Status, reason: str) -> Finding:
    evidence = {**finding.evidence, "status_by_reading": finding.status}
    remedy = None if status in ("pass", "skip") else finding.remedy
    return replace(finding, status=status, message=f"{finding.message} {reason}", remedy=remedy, evidence=evidence)


def _linking(finding: Finding, own: _Import | None, loaded: bool, refused: bool) -> Finding:
    if loaded:
        return _changed(finding, "skip", "That is not so when its package is imported: it loads.")
    if not own:
        return finding
    if not own.seen.imported:
        explained = not own.finding.details.needs_driver
        if explained and (finding.status == "warn" or not own.seen.used):
            return _changed(finding, "skip", "The `imports` probe reports what that does to the package.")
    elif finding.status == "warn":
        if refused:
            return _changed(finding, "warn", "The package imports all the same, so only what needs that will fail.")
        if not finding.details.loaded_on_demand:
            return _changed(finding, "skip", "The package imports without loading it.")
    elif finding.details.optional or (finding.details.one_of_several and not refused):
        return _changed(finding, "warn", "The package imports without it.")
    if finding.status == "fail" and not own.seen.used:
        return _changed(finding, "warn", "Importing the project's own dependencies does not import this package.")
    return finding


def _device_code(finding: Finding, own: _Import | None, is_loaded: bool, loaded: set[str]) -> Finding:
    evidence = finding.details
    if finding.status == "fail":
        return finding
    if serving := evidence.serving_alternatives:
        if is_loaded and loaded.isdisjoint(map(os.path.realpath, serving)):
            return _changed(finding, "fail", "But this is the one that the package loads here.")
        if not loaded.isdisjoint(map(os.path.realpath, serving)):
            return _changed(finding, "skip", "The package loads that one here.")
    if evidence.for_other_gpus and own and own.finding.status in ("pass", "skip"):
        return _changed(finding, "skip", "It is a part for another generation of GPUs.")
    if evidence.only_slower and own and not own.seen.used:
        return _changed(finding, "skip", "Importing the project's own dependencies does not import this package.")
    return finding
