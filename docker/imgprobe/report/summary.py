"""Findings as text for people: a grid of probes by target, the problems with remedies, and what is proven."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from imgprobe import probe_list, waivers
from imgprobe.evidence import Evidence
from imgprobe.findings import Finding, Level
from imgprobe.gpus import BY_ARCH, Gpu
from imgprobe.report import curves, grouping, identity
from imgprobe.report.grouping import ReportEntry, listed

_COLOURS = {"pass": "32", "warn": "33", "fail": "1;31", "skip": "2"}
_LEVELS = get_args(Level)
_SEEN = {
    "read": "read",
    "compiled": "compiled",
    "ran-on-cpu": "ran on CPU",
    "simulated": "simulated",
    "ran-on-gpu": "ran on GPU",
}
_WIDTH = 110
# What is about the image's making or handling, and says nothing of any target.
_OUTCOMES = ("check.build", "check.cache", "check.export", "check.push", "check.sbom", "check.wheel-export")
_NOT_PREDICTIONS = (
    *_OUTCOMES,
    "check.emulation",
    "check.gpu",
    "check.image",
    "check.baseline",
    "check.report",
    "check.user",
    "check.waiver",
    identity.PROJECT,
)
# The message of such a pass says all that there is to say.
_ONE_LINE = (
    "check.build",
    "check.emulation",
    "check.export",
    "check.image",
    "check.user",
    "check.wheel-export",
    "node.gpus",
)
_MOST_PACKAGES_NAMED = 5


def printable(text: str) -> str:
    """Text from an image or a log, with nothing left that could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text))


def layout(findings: Sequence[Finding]) -> tuple[dict[str, list[Finding]], list[Gpu], list[Finding]]:
    """The grid's rows and columns, and the findings that need telling beside it."""
    probed = [finding for finding in findings if finding.probe in probe_list.NAMES]
    checked = [f for f in findings if f.probe == "check" and f.id not in _NOT_PREDICTIONS]
    # Beside measurements, the assembler's decisions are worth one row. Without any, they are the report.
    patched = [finding for finding in findings if finding.probe == "patch" and probed]
    gpus = sorted({BY_ARCH[finding.arch] for finding in findings if finding.arch in BY_ARCH})
    rows: dict[str, list[Finding]] = {}
    for finding in (*checked, *patched, *probed):
        # Once there are measurements, the predictions are worth one row.
        rows.setdefault(finding.probe if probed else finding.id, []).append(finding)
    # The grid says all there is to say of a pass. A probe's skips are told in the closing sentences.
    in_grid = {id(f) for f in (*checked, *patched, *probed) if f.status == "pass" or (f.status == "skip" and probed)}
    # Neither tells of the node, nor that a library lacks what a step needs.
    in_grid -= {id(f) for f in probed if f.details.lacks or (f.id == "node.gpus" and f.status == "pass")}
    return (
        rows,
        gpus,
        [finding for finding in findings if id(finding) not in in_grid and finding.id != identity.PROJECT],
    )


def scope(findings: Sequence[Finding]) -> list[str]:
    """Return the sentences that say what was checked."""
    return list(dict.fromkeys(finding.message for finding in findings if finding.id == identity.PROJECT))


def waiver_to_paste(entry: ReportEntry, findings: Sequence[Finding]) -> tuple[str, list[str]]:
    """Return an introduction and the lines of TOML. There are no lines if no waiver would be applied."""
    project = next((finding for finding in findings if finding.id == identity.PROJECT), None)
    evidence = project.details if project else Evidence({})
    file = evidence.config or "imgtool.toml"
    table = "tool.imgtool.waive" if file.endswith("pyproject.toml") else "waive"
    lines = [line for waiver in waivers.covering(entry.findings) for line in waivers.to_toml(waiver, table)]
    if evidence.stack and not evidence.config:
        return f"To accept it, run `imgtool init --stack {evidence.stack}` and add this to {file}:", lines
    return f"To accept it, add this to {file}:", lines


def left_out(findings: Sequence[Finding]) -> list[str]:
    ids: dict[str, dict[str, None]] = {}
    for finding in findings:
        for what in finding.details.left_out:
            ids.setdefault(what, {})[finding.id] = None
    lines = [f"Left out of {listed(list(names))}: {what}." for what, names in ids.items()]
    skipped = list(dict.fromkeys(f.subject for f in findings if (f.id, f.status) == ("imports.package", "skip")))
    if skipped:
        lines.append(f"Not imported here (--json says why): {grouping.abridged(skipped, _MOST_PACKAGES_NAMED)}.")
    return lines


def render(findings: Sequence[Finding], colour: bool = False) -> str:
    rows, gpus, told = layout(findings)
    if rows.keys() == {"audit"}:
        return _render_audit(findings, gpus, colour)
    sections = [
        list(_grid(rows, gpus, colour)) if rows else [],
        [*_runs(findings), *(_wrap(line, "") for line in left_out(findings))],
        list(_details(told, findings, colour)),
        [*map(printable, scope(findings)), *(_wrap(sentence(gpu, findings), "") for gpu in gpus if rows)],
    ]
    return _joined(sections)


def _runs(findings: Sequence[Finding]) -> Iterator[str]:
    if rows := list(curves.rows(findings)):
        widths = [max(map(len, column)) for column in zip(curves.HEADINGS, *rows, strict=True)]
        for row in (curves.HEADINGS, *rows):
            yield printable("   ".join(map(str.ljust, row, widths)).rstrip())


def _joined(sections: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _render_audit(findings: Sequence[Finding], gpus: Sequence[Gpu], colour: bool) -> str:
    """Packages by targets, with failures first and the healthy folded into a count."""
    judged = [finding for finding in findings if finding.details.verdict]
    by_package: dict[str, list[Finding]] = {}
    for f in sorted(judged, key=_urgency):
        by_package.setdefault(f.details.package or f.subject.rpartition("/")[2], []).append(f)
    rows = {name: group for name, group in by_package.items() if group[0].status in ("fail", "warn")}
    if healthy := [f for name, group in by_package.items() if name not in rows for f in group]:
        count = len({finding.subject for finding in healthy})
        noun = "library" if count == 1 else "libraries"
        rows[f"{count} other {noun}" if rows else f"{count} {noun}"] = healthy

    def worst(cell: Sequence[Finding]) -> tuple[str, str]:
        first = min(cell, key=_urgency)
        verdicts = {f.details.verdict for f in cell if f.status == first.status}
        if len(verdicts) == 1:
            named = verdicts.pop()
        elif first.status == "pass":
            named = "loads"
        else:
            named = "several"
        return first.status, f"{'FAIL' if first.status == 'fail' else first.status}: {named}"

    told = [f for f in findings if f.status in ("fail", "warn") or (f.status == "skip" and f.arch is None)]
    grid, closing = [], list(map(printable, scope(findings)))
    if rows:
        grid = list(_grid(rows, gpus, colour, worst))
        closing.append(
            f"Read {len({f.subject for f in judged})} file(s) with device code. Nothing was compiled or run."
        )
    return _joined([grid, list(_details(told, findings, colour)), closing])


def _urgency(finding: Finding) -> int:
    return ("fail", "warn", "pass", "skip").index(finding.status)


def _paint(text: str, status: str, colour: bool) -> str:
    return f"\x1b[{_COLOURS[status]}m{text}\x1b[0m" if colour else text


def _wrap(text: str, indent: str) -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def about(findings: Sequence[Finding], gpu: Gpu | None) -> list[Finding]:
    """Return the findings that bear on a target. That something with no target compiled says nothing of one."""
    if gpu is None:
        return list(findings)
    return [
        finding
        for finding in findings
        if finding.arch == gpu.arch
        or (finding.arch is None and not (finding.status == "pass" and finding.level in ("compiled", "ran-on-gpu")))
    ]


def worst_of(findings: Sequence[Finding]) -> tuple[str, str]:
    statuses = {finding.status for finding in findings}
    if "fail" in statuses:
        return "fail", "FAIL"
    if not statuses - {"skip"}:
        return "skip", "skip"
    status = "warn" if "warn" in statuses else "pass"
    level = _best_level([f for f in findings if f.status != "skip"])
    return status, f"{status}: {_SEEN[level]}"


def _best_level(findings: Sequence[Finding]) -> Level:
    """What was compiled or run for the target itself says more than what ran for no target."""
    for_target = [f for f in findings if f.arch and f.level != "read"]
    return max((f.level for f in for_target or findings), key=_LEVELS.index)


def _grid(
    rows: Mapping[str, Sequence[Finding]],
    gpus: Sequence[Gpu],
    colour: bool,
    cell: Callable[[Sequence[Finding]], tuple[str, str]] = worst_of,
) -> Iterator[str]:
    width = max(map(len, rows)) + 3
    yield ("".ljust(width) + "".join(f"{gpu.arch} ({gpu.names[0]})".ljust(20) for gpu in gpus)).rstrip()
    columns: Sequence[Gpu | None] = gpus or (None,)
    for name, findings in rows.items():
        cells = [cell(about(findings, gpu)) for gpu in columns]
        row = "".join(_paint(text, status, colour) + " " * (20 - len(text)) for status, text in cells)
        yield f"{printable(name):{width}}{row}".rstrip()


def alike(findings: Sequence[Finding]) -> Iterator[tuple[Finding, str]]:
    """Yield the first finding and the heading of each entry of a report."""
    for entry in grouping.entries(findings):
        yield entry.first, entry.heading


def _details(told: Sequence[Finding], findings: Sequence[Finding], colour: bool) -> Iterator[str]:
    waiver: list[str] = []
    for entry in grouping.entries(told):
        if waiver:
            # This shows where the text to paste ends.
            yield ""
        introduction, waiver = waiver_to_paste(entry, findings)
        first = entry.first
        status = _paint(first.status.upper(), first.status, colour)
        if first.status == "pass" and first.id in _ONE_LINE:
            yield status + printable(f" {first.id}: {first.message}")
            continue
        yield status + printable(f" {entry.heading}")
        for message in entry.messages:
            yield _wrap(message, "     ")
        if entry.remedy:
            # Not wrapped, since a remedy may contain a command to copy.
            yield printable(f"     Remedy: {entry.remedy}")
        if waiver:
            yield printable(f"     {introduction}")
            yield from (f"       {line}" for line in waiver)


def sentence(gpu: Gpu, findings: Sequence[Finding]) -> str:
    measured = any(finding.probe in probe_list.NAMES for finding in findings)
    head, findings = f"{gpu.arch} ({', '.join(gpu.names)}):", about(findings, gpu)
    failed = [f.probe if f.probe in probe_list.NAMES else f.id for f in findings if f.status == "fail"]
    if failed := [name for name in dict.fromkeys(failed) if name not in _OUTCOMES]:
        return f"{head} not ready, since {listed(failed)} failed."
    waived = ", ".join(dict.fromkeys(f.id for f in findings if f.details.waived_status == "fail"))
    if not measured and any((f.id, f.status) == ("check.build", "fail") for f in findings):
        return f"{head} not ready, since the build failed."
    if not measured:
        doubts = [f"{waived} failed, but that is waived"] if waived else []
        if any((f.id, f.status) == ("check.base", "skip") for f in findings):
            doubts.append("torch is unknown, since the lock has none and the image's was not read")
        return f"{head} {'; '.join(doubts) or 'nothing in the lock rules it out'}. Nothing has been compiled or run."

    by_level: dict[str, list[str]] = {}
    for name in probe_list.NAMES:
        if passed := [f for f in findings if f.probe == name and f.status == "pass" and _proves(f)]:
            by_level.setdefault(_best_level(passed), []).append(name)
    verbs = {
        "ran-on-gpu": "ran on this GPU",
        "compiled": "compiled for it",
        "ran-on-cpu": "ran on the CPU",
        "read": "found code that loads",
    }
    proven = "; ".join(f"{listed(by_level[level])} {verb}" for level, verb in verbs.items() if level in by_level)
    if proven and not any(f.arch and f.probe in probe_list.NAMES and f.status in ("pass", "warn") for f in findings):
        proven = f"nothing is proven for this GPU; {proven}"
    simulated = [f.id.split(".")[1] for f in findings if (f.probe, f.status) == ("simulate", "pass")]
    nothing = "nothing is proven on a real GPU" if simulated else "nothing is proven"
    said = f"{head} {proven or nothing}."
    if any(f.id == "check.emulation" for f in findings):
        said += " Its CPU was emulated."
    elif any(f.id == "imports.platform" for f in findings):
        said += " The image was only audited."
    if simulated:
        other = next((f.details.system for f in findings if f.details.system in gpu.names[1:]), None)
        where = f"a simulated {other}" if other else "a simulation of it"
        said += f" Passed on {where}: {', '.join(dict.fromkeys(simulated))}."
    if waiting := ", ".join(dict.fromkeys(f.probe for f in findings if _waits(f))):
        said += f" Not yet run on this GPU: {waiting}."
    if waived:
        said += f" Failed, but waived: {waived}."
    return said


def _waits(finding: Finding) -> bool:
    gpu_ids = {probe.gpu_id for probe in probe_list.PROBES}
    return finding.status == "skip" and (finding.id in gpu_ids or finding.details.needs_gpu)


def _proves(finding: Finding) -> bool:
    return finding.level != "read" or bool(finding.details.verdict)
