"""Sorts the output of a job by node, and joins the nodes' reports into one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from imgprobe.findings import Finding
from imgprobe.harness.protocol import EventReader
from imgprobe.report.progress import Watcher

# `srun --label` begins each line like this.
_LABEL = re.compile(r" *(\d+): ")


class _OtherNode(Watcher):
    def __init__(self, watcher: Watcher, index: int) -> None:
        self._watcher, self._index = watcher, index

    def log(self, name: str, text: str) -> None:
        self._watcher.log(_log_name(name, self._index), text)


class NodeEvents:
    def __init__(self, watcher: Watcher, count: int) -> None:
        others = (_OtherNode(watcher, index) for index in range(1, count))
        self.readers = [EventReader(each) for each in (watcher, *others)]

    def receive(self, line: str) -> bool:
        label = _LABEL.match(line)
        index = int(label[1]) if label else 0
        return self.readers[index if index < len(self.readers) else 0].receive(line)


def joined(reports: Sequence[Sequence[Finding]]) -> list[Finding]:
    """The first node's report is whole. Each other adds its own GPUs, and whatever went otherwise there."""
    first, *others = reports
    known = {(each.id, each.arch, each.subject, each.status) for each in first}
    found = list(first)
    for index, report in enumerate(others, 1):
        for each in report:
            is_new = (each.id, each.arch, each.subject, each.status) not in known
            if is_new or each.status == "fail" or each.id in ("node.gpus", "node.compute"):
                evidence = {**each.evidence, "node": index}
                if each.details.log_name:
                    evidence["log_name"] = _log_name(each.details.log_name, index)
                found.append(replace(each, subject=f"{each.subject} on node {index}", evidence=evidence))
    return found


def _log_name(name: str, index: int) -> str:
    return f"node{index}-{name}"
