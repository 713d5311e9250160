"""What a CI system provides and expects: the branch that is built, and GitHub's folds, annotations and summary."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgprobe.findings import Finding
from imgprobe.report import formats, grouping
from imgprobe.report.summary import printable
from imgtool import process

_KINDS = {"fail": "error", "warn": "warning"}
# GitHub drops a step's summary that is over 1 MiB.
_LONGEST_SUMMARY = 900_000

# CI checks out a commit, so git itself does not know. A pull request's own branch comes before the merge's.
_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME")


def _active() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _send(name: str, text: str = "", title: str = "") -> None:
    def escaped(text: str, special: str = "") -> str:
        return "".join(f"%{ord(x):02X}" if x in f"%\r\n{special}" else x for x in printable(text))

    if _active():
        # The runner reads both streams, and standard output may be JSON.
        properties = f" title={escaped(title, ':,')}" if title else ""
        print(f"::{name}{properties}::{escaped(text)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def fold(title: str) -> Iterator[None]:
    _send("group", title)
    try:
        yield
    finally:
        _send("endgroup")


def publish(title: str, findings: Sequence[Finding]) -> None:
    if not _active():
        return
    for entry in grouping.entries(finding for finding in findings if finding.status in _KINDS):
        archs = ",".join(dict.fromkeys(finding.arch for finding in entry.findings if finding.arch))
        about = " ".join(filter(None, (title, entry.first.id, archs)))
        _send(
            _KINDS[entry.first.status], "\n".join(filter(None, (entry.subject, *entry.messages, entry.remedy))), about
        )
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            heading = f"# {title}\n\n" if title else ""
            text = heading + formats.markdown(findings) + "\n\n"
            if file.tell() + len(text) < _LONGEST_SUMMARY:
                file.write(text)


def main_branch() -> str:
    return os.environ.get("IMGTOOL_MAIN_BRANCH") or os.environ.get("CI_DEFAULT_BRANCH") or "main"


def current_branch(folder: Path) -> str:
    named = next(filter(None, map(os.environ.get, _VARIABLES)), None)
    return named or process.answer("git", "branch", "--show-current", cwd=folder).strip() or main_branch()
