"""Prints a command's findings, for a program or for a person, and gives its exit status."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from imgprobe import findings as reports
from imgprobe.findings import Finding
from imgprobe.report import curves, summary


def conclude(findings: Sequence[Finding], as_json: bool) -> int:
    findings = reports.masked(findings)
    if as_json:
        print(reports.to_json(findings))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        print(curves.fitted(summary.render(findings, colour), sys.stdout.encoding))
    return 0 if reports.ok(findings) else 1
