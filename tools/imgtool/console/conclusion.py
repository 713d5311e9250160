"""Ends a command: its findings on standard output, and for the CI system that runs it."""

from collections.abc import Mapping, Sequence

from imgprobe.findings import Finding, masked
from imgprobe.report import output
from imgtool import ci


def conclude(findings: Sequence[Finding], as_json: bool) -> int:
    return conclude_each({"": findings}, as_json)


def conclude_each(sections: Mapping[str, Sequence[Finding]], as_json: bool) -> int:
    """People get a grid for each section, and programs one report."""
    for title, findings in sections.items():
        ci.publish(title if len(sections) > 1 else "", masked(findings))
    if as_json or len(sections) == 1:
        return output.conclude([finding for findings in sections.values() for finding in findings], as_json)
    statuses = {}
    for title, findings in sections.items():
        print(f"== {title} ==")
        statuses[title] = output.conclude(findings, as_json)
        print()
    print("\n".join(f"{'FAIL' if status else 'pass'}  {title}" for title, status in statuses.items()))
    return max(statuses.values())
