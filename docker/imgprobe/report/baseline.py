"""What has changed since an earlier report. A change for the worse is a warning, and none is a failure."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgprobe import findings as reports
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.report import curves, facts

_ID = "check.baseline"
_BEST_FIRST = ("pass", "warn", "skip", "fail")
_LOSS_CHANGE = 0.02
"""This is a fraction of the first loss."""
_SPEED_CHANGE = 1.25
_MEMORY_CHANGE, _MEMORY_RISE = 0.01 * 2**30, 1.01

Key = tuple[str, str | None, str]


def read(path: Path) -> list[Finding]:
    """Reads a report, or the folder that --report wrote."""
    next_step = "Give --baseline what --json printed, or a folder that --report wrote."
    try:
        data = (path / "report.json" if path.is_dir() else path).read_bytes()
        return reports.from_json(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise BadInput(f"The baseline {error.filename} cannot be read: {error.strerror}.", next_step) from error
    except ValueError as error:
        raise BadInput(f"The baseline {path} is not a report: {error}.", next_step) from error


def compare(before: Sequence[Finding], now: Sequence[Finding]) -> list[Finding]:
    changes = [*_facts(before, now), *_findings(_keyed(before), _keyed(now))]
    return changes or [Finding(_ID, "pass", None, "read", "everything", "Nothing has changed since the baseline.")]


def _change(subject: str, what: str, before: object, now: object, worse: bool = False) -> Finding:
    evidence = {"what": what, "before": before, "now": now}
    message = f"Its {what} was {before}, and is now {now}."
    return Finding(_ID, "warn" if worse else "pass", None, "read", subject, message, None, evidence)


def _facts(before: Sequence[Finding], now: Sequence[Finding]) -> Iterator[Finding]:
    """A fact that only one report has is left to the findings, which say why."""
    old, new = facts.gather(before), facts.gather(now)
    return (_change(name, "value", old[name], new[name]) for name in old if new.get(name, old[name]) != old[name])


def _keyed(findings: Sequence[Finding]) -> dict[Key, Finding]:
    ranked = sorted(findings, key=lambda finding: _BEST_FIRST.index(finding.status))
    return {
        (f.id, f.arch, f.subject): f for f in ranked if f.id not in (_ID, "check.image", "check.build", "check.project")
    }


def _findings(before: dict[Key, Finding], now: dict[Key, Finding]) -> Iterator[Finding]:
    for key, new in now.items():
        name = f"{new.id}{f' for {new.arch}' if new.arch else ''} in {new.subject}"
        if not (old := before.get(key)):
            if new.status in ("warn", "fail"):
                yield _change(name, "status", "absent", new.status, worse=True)
        elif old.status != new.status:
            worse = _BEST_FIRST.index(new.status) > _BEST_FIRST.index(old.status)
            yield _change(name, "status", old.status, new.status, worse)
        elif new.status == "pass":
            yield from _figures(name, old, new)
        if old and (was := old.details.needed) and (needs := new.details.needed) and abs(needs - was) >= _MEMORY_CHANGE:
            worse = needs > was * _MEMORY_RISE
            yield _change(name, "peak GPU memory", f"{was / 2**30:.2f} GiB", f"{needs / 2**30:.2f} GiB", worse)
    if gone := [f for key, f in before.items() if key not in now and f.status == "pass"]:
        ids = sorted({finding.id for finding in gone})
        message = f"{len(gone)} finding(s) that passed in the baseline are not in this report: {', '.join(ids)}."
        remedy = "If that was not meant, use the baseline's targets, probes and recipes."
        yield Finding(_ID, "warn", None, "read", "what ran", message, remedy, {"what": "absent", "ids": ids})


def _figures(name: str, old: Finding, new: Finding) -> Iterator[Finding]:
    losses, later = old.details.losses, new.details.losses
    if losses and later and losses[0] and losses[-1] and later[-1]:
        rise = (later[-1] - losses[-1]) / losses[0]
        if abs(rise) > _LOSS_CHANGE:
            yield _change(name, "last loss", losses[-1], later[-1], worse=rise > 0)
    digests = old.details.weights[:1] + new.details.weights[:1]
    if len(digests) == 2 and digests[0] != digests[1]:
        yield _change(name, "digest of the final weights", digests[0], digests[1])
    # On the CPU the probes share their cores, so their times say nothing.
    if new.level == "ran-on-gpu":
        was, now = curves.step_seconds(old.details), curves.step_seconds(new.details)
        if was and now and max(was / now, now / was) > _SPEED_CHANGE:
            yield _change(name, "step time", f"{was * 1000:.1f} ms", f"{now * 1000:.1f} ms", worse=now > was)
        was, now = old.details.bus_gb_per_second, new.details.bus_gb_per_second
        if was and now and max(was / now, now / was) > _SPEED_CHANGE:
            yield _change(name, "bus bandwidth", f"{was:g} GB/s", f"{now:g} GB/s", worse=now < was)
