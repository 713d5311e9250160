"""Folds findings into a report's entries, one for each package and cause, and puts the most useful first."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from imgprobe.findings import Finding
from imgprobe.gpus import BY_ARCH

_STATUSES = ("fail", "warn", "pass", "skip")
_TARGET_WORDS = "|".join(re.escape(word) for gpu in BY_ARCH.values() for word in (gpu.arch, *gpu.names))
_TARGET = re.compile(rf"((?<![\w.])(?:(?:sm|compute)_\d+[af]?|(?:{_TARGET_WORDS})[af]?)(?!\w|\.\d))")
_MOST_SUBJECTS = 3
_MOST_MESSAGES = 3


@dataclass(frozen=True)
class ReportEntry:
    findings: Sequence[Finding]

    @property
    def first(self) -> Finding:
        return self.findings[0]

    @property
    def heading(self) -> str:
        ids = ", ".join(dict.fromkeys(finding.id for finding in self.findings))
        if archs := ", ".join(dict.fromkeys(finding.arch for finding in self.findings if finding.arch)):
            ids += f" for {archs}"
        return f"{ids}: {self.subject}"

    @property
    def subject(self) -> str:
        subjects = list(dict.fromkeys(finding.subject for finding in self.findings))
        package = self.first.details.package
        if not package:
            return abridged(subjects, _MOST_SUBJECTS)
        if hidden := len(self._all_messages()) - len(self.messages):
            return f"{package} (--json has {hidden} more like this)"
        if len(subjects) == 1 and subjects[0].startswith("/"):
            return f"{package}, {subjects[0]}"
        return package

    @property
    def messages(self) -> list[str]:
        """One message explains a shared cause or a warning. A failure with no named cause shows a few."""
        several = self.first.status == "fail" and not self.first.details.cause
        return self._all_messages()[: _MOST_MESSAGES if several else 1]

    @property
    def remedy(self) -> str | None:
        """A remedy that names its target may be a command, so it is shown for one target."""
        having = [finding for finding in self.findings if finding.remedy]
        if not having:
            return None
        alike = [finding for finding in having if (finding.id, finding.subject) == (having[0].id, having[0].subject)]
        if alike[-1].arch and len({finding.remedy for finding in alike}) > 1:
            return f"(Shown for {alike[-1].arch}.) {alike[-1].remedy}"
        return having[0].remedy

    def _all_messages(self) -> list[str]:
        by_wording: dict[str, list[str]] = {}
        for finding in self.findings:
            by_wording.setdefault(_without_target(finding.message, finding), []).append(finding.message)
        return [_merged(messages) for messages in by_wording.values()]


def entries(findings: Iterable[Finding]) -> list[ReportEntry]:
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in sorted(findings, key=_rank):
        groups.setdefault(_key(finding), []).append(finding)

    # Within a rank, the entries of one package stand together.
    places: dict[object, int] = {}
    for key, group in groups.items():
        places.setdefault(_package(group[0]) or key, len(places))
    ordered = sorted(groups, key=lambda key: (_rank(groups[key][0]), places[_package(groups[key][0]) or key]))
    return [ReportEntry(groups[key]) for key in ordered]


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def abridged(names: Sequence[str], most: int) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"


def _package(finding: Finding) -> str:
    return finding.details.package


def _rank(finding: Finding) -> tuple[int, int]:
    """Failures come first, then warnings about the target GPUs and their drivers, then other warnings."""
    if finding.status == "fail":
        # That the image was not tagged is only a result of the other failures.
        return 0, int(finding.id == "check.build")
    if finding.status != "warn":
        return _STATUSES.index(finding.status), 0
    if finding.details.waived:
        return 1, 2
    about_gpu = finding.arch or finding.probe == "node" or finding.id.endswith((".driver", ".gpu"))
    return 1, 0 if about_gpu else 1


def _key(finding: Finding) -> tuple[object, ...]:
    evidence = finding.details
    common = (finding.status, evidence.waived, _package(finding))
    if evidence.cause:
        return (*common, evidence.cause)
    if _package(finding) and evidence.verdict:
        return (*common, finding.id, evidence.verdict)
    remedy = _without_target(finding.remedy or "", finding)
    if _package(finding):
        return (*common, finding.id, remedy)
    # Targets need different CUDA versions, so a remedy's numbers may differ where the problem is the same.
    if finding.arch:
        remedy = re.sub(r"[\d.]+", "", remedy)
    return (*common, finding.id, _without_target(finding.message, finding), remedy)


def _without_target(text: str, finding: Finding) -> str:
    return _TARGET.sub("\0", text) if finding.arch else text


def _merged(messages: Sequence[str]) -> str:
    """Join messages that differ only in the targets that they name into one that names them all."""
    columns = zip(*(_TARGET.split(message) for message in messages), strict=False)
    return "".join(listed(list(dict.fromkeys(column))) for column in columns)
