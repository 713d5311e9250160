"""Applies the config's waivers to findings, and reports the waivers that match none."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from imgprobe import probe_list, recipes, waivers
from imgprobe.findings import Finding
from imgprobe.suggestions import did_you_mean
from imgtool.config.schema import Waiver

_PREFIXES = (*probe_list.NAMES, "check", "patch")
# Whether a run has these findings depends on its machine and its flags.
_OCCASIONAL = ("check.gpu", "check.driver", "check.user", "audit.driver", "patch.variable", "imports.python")
# A probe with one of these findings did not get as far as its other findings.
_NOT_RUN = (".start", ".platform", ".installed")


def apply(findings: Iterable[Finding], configured: Sequence[Waiver]) -> list[Finding]:
    """Turn waived failures into warnings, and mark the other failures as ones that a waiver would cover."""
    return [
        replace(each, evidence={**each.evidence, waivers.WAIVABLE: True}) if each.status == "fail" else each
        for each in waivers.apply(findings, [waiver.rule for waiver in configured])
    ]


def unmatched(findings: Sequence[Finding], configured: Sequence[Waiver], lock_checked: bool = False) -> list[Finding]:
    """Return a warning for each waiver that matches nothing, though this run would have had such a finding."""
    ids = sorted({finding.id for finding in findings})
    warnings = []
    for waiver in (each.rule for each in configured):
        if any(map(waiver.covers, findings)) or not _would_have_been_found(waiver, findings, lock_checked):
            continue
        if waiver.id in ids:
            message = f"The waiver for {waiver.id} matches nothing: no such finding has its `arch` and `subject`."
            remedy = "Correct those keys, or remove the waiver if it is no longer needed."
        else:
            message = f"The waiver for {waiver.id} matches nothing: no finding has that id."
            remedy = "Correct its `id`, or remove the waiver if it is no longer needed."
            remedy = did_you_mean(waiver.id, ids, cutoff=0.8) + remedy
        warnings.append(Finding("check.waiver", "warn", None, "read", waiver.id, message, remedy))
    return warnings


def _would_have_been_found(waiver: waivers.WaiverRule, findings: Sequence[Finding], lock_checked: bool) -> bool:
    prefix, _, name = waiver.id.partition(".")
    if prefix not in _PREFIXES or not name or "*" in name:
        return True
    if waiver.id in _OCCASIONAL:
        return False
    if waiver.arch and not {finding.arch for finding in findings} & set(waiver.archs):
        return False
    if prefix == "check":
        return lock_checked
    own = [finding for finding in findings if finding.probe == prefix]
    if not own or any(finding.id.endswith(_NOT_RUN) for finding in own):
        return False
    if prefix == probe_list.NODE.name:
        return any(finding.id == waiver.id for finding in own)
    if prefix == probe_list.MEGATRON.name:
        return not any(recipe in name for recipe in recipes.NAMES)
    return True
