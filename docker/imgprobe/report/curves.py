"""The training runs among some findings, as rows for people: a small loss curve and the figures."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from imgprobe.evidence import Evidence
from imgprobe.findings import Finding

HEADINGS = ("run", "on", "loss", "curve", "step")
_BLOCKS = "▁▂▃▄▅▆▇█"
_PLAIN = "_.,-~=*#"


def finite(values: Iterable[object]) -> list[float | None]:
    """JSON has no NaN, so None stands for whatever is not a finite number."""
    return [value if isinstance(value, int | float) and math.isfinite(value) else None for value in values]


def curve(losses: Sequence[float | None]) -> str:
    known = [loss for loss in losses if loss is not None]
    low, high = min(known, default=0), max(known, default=0)
    scale = (len(_BLOCKS) - 1) / ((high - low) or 1)
    return "".join("!" if loss is None else _BLOCKS[round((loss - low) * scale)] for loss in losses)


def fitted(text: str, encoding: str | None) -> str:
    """Replaces the characters that a stream of this encoding cannot show."""
    try:
        _BLOCKS.encode(encoding or "ascii")
    except UnicodeError:
        text = text.translate(str.maketrans(_BLOCKS, _PLAIN))
    return text.encode(encoding or "ascii", "replace").decode(encoding or "ascii")


def step_seconds(evidence: Evidence) -> float | None:
    """Returns the median, since the first steps compile and capture."""
    seconds = [each for each in evidence.step_seconds if each is not None]
    return statistics.median(seconds) if seconds else None


def rows(findings: Iterable[Finding]) -> Iterator[tuple[str, ...]]:
    for finding in findings:
        if losses := finding.details.losses:
            first, last = ("NaN" if loss is None else f"{loss:.2f}" for loss in (losses[0], losses[-1]))
            seconds = step_seconds(finding.details)
            step = "" if seconds is None else f"{seconds * 1000:.0f} ms"
            yield finding.id, finding.arch or "CPU", f"{first} to {last}", curve(losses), step
