"""Findings as text for people: a grid of probes by target, the problems with remedies, and what is proven."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import get_args

from imgprobe import probes
from imgprobe.findings import Finding, Level
from imgprobe.gpus import BY_ARCH, Gpu

_COLOURS = {"pass": "32", "warn": "33", "fail": "1;31", "skip": "2"}
_LEVELS = get_args(Level)
_SEEN = {"read": "read", "compiled": "compiled", "ran-on-cpu": "ran on CPU", "ran-on-gpu": "ran on GPU"}
_WIDTH = 110


def printable(text: str) -> str:
    """Text from an image or a log, with nothing left that could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text))


def progress_line(finding: Finding) -> str:
    return printable(f"  {finding.status:4}  {finding.id:28} {finding.arch or '':4}  {finding.subject}")


def render(findings: Sequence[Finding], colour: bool = False) -> str:
    probed = [finding for finding in findings if finding.probe in probes.NAMES]
    gpus = sorted({BY_ARCH[finding.arch] for finding in findings if finding.arch in BY_ARCH})
    told = [f for f in findings if f.status in ("fail", "warn") or f.probe not in probes.NAMES]
    sections = [
        list(_grid(probed, gpus, colour)) if probed else [],
        list(_details(told, colour)),
        [_wrap(_sentence(gpu, findings), "") for gpu in gpus] if probed else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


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


def _about(findings: Sequence[Finding], probe: str, gpu: Gpu | None) -> list[Finding]:
    return [f for f in findings if f.probe == probe and (not gpu or f.arch in (None, gpu.arch))]


def _cell(findings: Sequence[Finding]) -> tuple[str, str]:
    statuses = {finding.status for finding in findings}
    if "fail" in statuses:
        return "fail", "FAIL"
    if not statuses - {"skip"}:
        return "skip", "skip"
    status = "warn" if "warn" in statuses else "pass"
    level = max((f.level for f in findings if f.status != "skip"), key=_LEVELS.index)
    return status, f"{status}: {_SEEN[level]}"


def _grid(findings: Sequence[Finding], gpus: Sequence[Gpu], colour: bool) -> Iterator[str]:
    yield ("probe".ljust(12) + "".join(f"{gpu.arch} ({gpu.names[0]})".ljust(20) for gpu in gpus)).rstrip()
    columns: Sequence[Gpu | None] = gpus or (None,)
    for probe in dict.fromkeys(finding.probe for finding in findings):
        cells = [_cell(_about(findings, probe, gpu)) for gpu in columns]
        row = "".join(_paint(text, status, colour) + " " * (20 - len(text)) for status, text in cells)
        yield f"{probe:12}{row}".rstrip()


def _details(findings: Sequence[Finding], colour: bool) -> Iterator[str]:
    """Failures first. Findings that differ only in their target are told once."""
    alike: dict[tuple[str, str, str, str, str | None], list[str]] = {}
    for f in sorted(findings, key=lambda f: (f.status != "fail", f.status != "warn")):
        alike.setdefault((f.status, f.id, f.subject, f.message, f.remedy), []).extend([f.arch] if f.arch else [])
    for (status, id, subject, message, remedy), archs in alike.items():
        targets = f" for {', '.join(archs)}" if archs else ""
        yield _paint(status.upper(), status, colour) + printable(f" {id}{targets}: {subject}")
        yield _wrap(message, "     ")
        if remedy:
            yield _wrap(f"Remedy: {remedy}", "     ")


def _sentence(gpu: Gpu, findings: Sequence[Finding]) -> str:
    head = f"{gpu.arch} ({', '.join(gpu.names)}):"
    groups = {name: _about(findings, name, gpu) for name in dict.fromkeys(finding.probe for finding in findings)}
    if failed := [name for name, group in groups.items() if any(f.status == "fail" for f in group)]:
        return f"{head} not ready, since {_listed(failed)} failed."

    by_level: dict[str, list[str]] = {}
    for name, group in groups.items():
        if levels := [f.level for f in group if f.status == "pass" and f.level != "read"]:
            by_level.setdefault(max(levels, key=_LEVELS.index), []).append(name)
    verbs = {"ran-on-gpu": "ran on this GPU", "compiled": "compiled for it", "ran-on-cpu": "ran on the CPU"}
    proven = "; ".join(f"{_listed(by_level[level])} {verb}" for level, verb in verbs.items() if level in by_level)
    gpu_ids = {probe.gpu_id for probe in probes.PROBES}
    waiting = [f.probe for f in findings if f.status == "skip" and f.arch == gpu.arch and f.id in gpu_ids]
    rest = f" Not yet run on this GPU: {', '.join(dict.fromkeys(waiting))}." if waiting else ""
    return f"{head} {proven or 'nothing is proven'}.{rest}"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
