"""The training runs among some findings, as rows for people: a small loss curve and the figures."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from imgprobe.findings import Finding

HEADINGS = ("run", "on", "loss", "curve", "step")
BLOCKS = "▁▂▃▄▅▆▇█"
PLAIN = "_.,-~=*#"


def numbers(evidence: Mapping[str, Any], key: str) -> list[float | None]:
    """A list of figures from a report that anyone may have written. None stands for one that is not finite."""
    values = evidence.get(key)
    return [value if isinstance(value, int | float) else None for value in values] if isinstance(values, list) else []


def curve(losses: Sequence[float | None], marks: str = BLOCKS) -> str:
    finite = [loss for loss in losses if loss is not None]
    low, high = min(finite, default=0), max(finite, default=0)
    scale = (len(marks) - 1) / ((high - low) or 1)
    return "".join("!" if loss is None else marks[round((loss - low) * scale)] for loss in losses)


def step_seconds(evidence: Mapping[str, Any]) -> float | None:
    """The median, since the first steps compile and capture."""
    seconds = [each for each in numbers(evidence, "step_seconds") if each is not None]
    return statistics.median(seconds) if seconds else None


def rows(findings: Iterable[Finding], marks: str = BLOCKS) -> Iterator[tuple[str, ...]]:
    for finding in findings:
        if losses := numbers(finding.evidence, "losses"):
            first, last = ("NaN" if loss is None else f"{loss:.2f}" for loss in (losses[0], losses[-1]))
            seconds = step_seconds(finding.evidence)
            step = "" if seconds is None else f"{seconds * 1000:.0f} ms"
            yield finding.id, finding.arch or "CPU", f"{first} to {last}", curve(losses, marks), step
