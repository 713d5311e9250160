"""Findings as Markdown and as JUnit XML."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from xml.etree import ElementTree

from imgprobe.findings import Finding, ok
from imgprobe.report import curves, facts, grouping, summary


def markdown(findings: Sequence[Finding]) -> str:
    rows, gpus, told = summary.layout(findings)
    counts = Counter(finding.status for finding in findings)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("fail", "warn", "pass", "skip") if counts[status])
    grid = [
        (name, *(summary.worst_of(summary.about(row, gpu))[1] for gpu in gpus or (None,))) for name, row in rows.items()
    ]
    parts = [
        f"## {'Passed' if ok(findings) else 'FAILED'}: {tally or 'no findings'}",
        *map(markdown_text, summary.scope(findings)),
        markdown_table(("probe", *([f"{gpu.arch} ({gpu.names[0]})" for gpu in gpus] or ["result"])), grid),
        "\n".join(f"- {markdown_text(summary.sentence(gpu, findings))}" for gpu in gpus if rows),
        *_problems([finding for finding in told if (finding.id, finding.status) != ("check.image", "pass")], findings),
        markdown_table(curves.HEADINGS, curves.rows(findings)),
        "\n".join(f"- {markdown_text(line)}" for line in summary.left_out(findings)),
        markdown_table(("what was tested", "value"), facts.gather(findings).items()),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown_text(text: str) -> str:
    """One line in which nothing is markup, a link or a mention."""
    line = re.sub(
        r"[\\`*_\[\]<>|&~#$!@]|:(?=//|\w+:)|(?<=www)\.", r"\\\g<0>", " ".join(summary.printable(text).split())
    )
    return re.sub(r"^(\d*)([-+=]|[.)](?= |$))", r"\1\\\2", line)


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]]) if lines[1:] else ""


def _problems(told: Sequence[Finding], findings: Sequence[Finding]) -> Iterator[str]:
    for entry in grouping.entries(told):
        first = entry.first
        yield f"**{first.status.upper()}** {markdown_text(entry.heading)}"
        paragraphs = [*entry.messages, f"Remedy: {entry.remedy}"] if entry.remedy else entry.messages
        yield "\n>\n".join(f"> {markdown_text(paragraph)}" for paragraph in paragraphs)
        introduction, waiver = summary.waiver_to_paste(entry, findings)
        if waiver:
            yield markdown_text(introduction)
            yield _fenced("\n".join(waiver), "toml")
        if first.status == "fail" and (log := summary.printable(first.details.log)):
            yield f"<details><summary>The end of the log</summary>\n\n{_fenced(log)}\n\n</details>"


def _fenced(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def junit(findings: Sequence[Finding]) -> str:
    """A suite for each probe and a case for each finding. JUnit has no warnings, so they pass with their text."""
    root = _element(None, "testsuites", name="imgtool", **_counts(findings))
    tested = facts.gather(findings)
    for probe in dict.fromkeys(finding.probe for finding in findings):
        own = [finding for finding in findings if finding.probe == probe]
        suite = _element(root, "testsuite", name=probe, **_counts(own))
        properties = _element(suite, "properties")
        for name, value in tested.items():
            _element(properties, "property", name=name, value=value)
        for finding in own:
            _case(suite, finding)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _case(suite: ElementTree.Element, finding: Finding) -> None:
    name = " ".join(filter(None, [finding.id, finding.arch, finding.subject]))
    case = _element(suite, "testcase", classname=finding.probe, name=name)
    if (seconds := finding.details.seconds) is not None:
        case.set("time", f"{seconds:.3f}")
    said = [finding.message, f"Remedy: {finding.remedy}" if finding.remedy else ""]
    if finding.status == "fail":
        text = "\n\n".join(filter(None, [*said, finding.details.log]))
        _element(case, "failure", text, message=finding.message, type=finding.id)
    elif finding.status == "skip":
        _element(case, "skipped", message=finding.message)
    figures = [f"{key}: {finding.evidence[key]}" for key in ("losses", "step_seconds") if key in finding.evidence]
    _element(case, "system-out", "\n".join(filter(None, [f"{finding.status}, {finding.level}", *said, *figures])))


def _counts(findings: Sequence[Finding]) -> dict[str, str]:
    counts = Counter(finding.status for finding in findings)
    return {"tests": str(len(findings)), "failures": str(counts["fail"]), "errors": "0", "skipped": str(counts["skip"])}


def _element(parent: ElementTree.Element | None, tag: str, text: str = "", /, **attributes: str) -> ElementTree.Element:
    element = ElementTree.Element(tag, {name: _xml(value) for name, value in attributes.items()})
    element.text = _xml(text) or None
    if parent is not None:
        parent.append(element)
    return element


def _xml(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "", summary.printable(text))
