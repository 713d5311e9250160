"""Runs a function in fresh processes, one for each rank, and names the rank that raises, dies or hangs."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgprobe.harness.nodes import NodePlace
from imgprobe.harness.steps import Context, ProcessLost, StepFailed, Unsupported
from imgprobe.harness.supervision import Deadline, ProcessLog, SupervisedProcess
from imgprobe.masking import mask
from imgprobe.system import child

_POLL = 0.1


@dataclass
class _Rank:
    number: int
    process: SupervisedProcess
    folder: Path
    events: list[dict[str, Any]] = field(default_factory=list)

    def read(self) -> None:
        self.events = list(map(json.loads, (self.folder / "events").read_text().split("\n")[:-1]))

    def last(self, key: str, default: Any = None) -> Any:
        return next((event[key] for event in reversed(self.events) if key in event), default)


def launch(
    context: Context,
    function: str,
    argument: object,
    count: int = 1,
    env: Mapping[str, str] | None = None,
    describe: Callable[[Any], str] = str,
) -> list[Any]:
    """Returns each rank's `module:function(place, argument)`. `describe` formats rank 0's latest figures.

    `count` ranks start here. In a task that runs across nodes, as many start on each of the others.
    """
    node = node_of(context)
    first, total = (node.index * count, node.count * count) if node else (0, count)
    common = {"count": total, "first_on_node": first, "address": f"{node.first_host}:{node.port}" if node else ""}
    with tempfile.TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True) as folder:
        ranks: list[_Rank] = []
        blamed: Sequence[_Rank] = ()
        try:
            for number in range(first, first + count):
                ranks.append(_start(function, argument, number, common, Path(folder), env or {}))
            blamed, error = _watch(ranks, total, context, describe)
        finally:
            for rank in ranks:
                rank.process.kill()
            # A finding quotes the end of the log.
            for rank in sorted(ranks, key=lambda each: each in blamed):
                print(f"-- rank {rank.number} of {total}\n{rank.process.log.read()}", flush=True)
        if error:
            raise error
        return list(ranks[0].last("everyone") or [rank.last("result") for rank in ranks])


def node_of(context: Context) -> NodePlace | None:
    return NodePlace(**context.options["nodes"]) if "nodes" in context.options else None


def subject_of(context: Context) -> str:
    """A step across nodes has the same id as the one on a single node, and this subject tells them apart."""
    node = node_of(context)
    return f"{context.venv.root} on {node.count} nodes" if node else ""


def _start(
    function: str, argument: object, number: int, common: Mapping[str, object], parent: Path, env: Mapping[str, str]
) -> _Rank:
    folder = parent / str(number)
    folder.mkdir()
    (folder / "events").touch()
    place = {**common, "rank": number, "shared": str(parent), "folder": str(folder)}
    request = {"function": function, "argument": argument, "place": place}
    process = SupervisedProcess(sys.executable, "imgprobe.harness.rank", request, ProcessLog(folder / "log"), env)
    return _Rank(number, process, folder)


def _watch(
    ranks: Sequence[_Rank], total: int, context: Context, describe: Callable[[Any], str]
) -> tuple[Sequence[_Rank], Exception | None]:
    seen, deadline = 0, Deadline(context.time_limit)
    while True:
        ended = [rank for rank in ranks if rank.process.status is not None]
        for rank in ranks:
            rank.read()
        if failed := [rank for rank in ended if rank.process.status or rank.last("result") is None]:
            # The others fail too, on losing their peer. One that died without a word was first.
            failed += [rank for rank in ranks if rank.last("error") or rank.process.status]
            first = min(failed, key=lambda rank: rank.last("failed_at", 0))
            return [first], _death(first, total)
        if len(ended) == len(ranks):
            return [], None
        events = sum(len(rank.events) for rank in ranks)
        if events != seen:
            seen = events
            deadline.restart()
        elif deadline.has_passed:
            return _hang([rank for rank in ranks if rank not in ended], total, context.time_limit)
        figures = ranks[0].last("figures")
        context.report(describe(figures) if figures else ranks[0].last("doing", "starting"))
        time.sleep(_POLL)


def _death(rank: _Rank, count: int) -> Exception:
    if lacks := rank.last("unsupported"):
        return Unsupported(lacks)
    doing = rank.last("doing", "starting")
    if error := rank.last("error"):
        return StepFailed(f"rank {rank.number} of {count}, while {doing}: {error}" if count > 1 else error)
    said = child.telling_line(mask(rank.process.log.read(), os.environ).partition("Fatal Python error")[0][-1000:])
    ending = child.ending(rank.process.status or 0)
    message = f"{_who([rank], count)} died ({ending}) while {doing}."
    if said:
        message += f" It last said: {said}"
    return ProcessLost(message, rank.process.status or 1)


def _hang(running: Sequence[_Rank], count: int, limit: float) -> tuple[Sequence[_Rank], Exception]:
    """Ranks wait for the slowest, so the one that got least far is holding up the rest."""
    least = min(len(rank.events) for rank in running)
    behind = [rank for rank in running if len(rank.events) == least]
    for rank in running:
        rank.process.send_signal(signal.SIGUSR1)  # it writes its stack to its log
    time.sleep(0.5)
    said = f"{_who(behind, count)} hung while {behind[0].last('doing', 'starting')}, and was killed after {limit:g} s"
    remedy = "The log has each rank's stack. On a slow machine, raise --timeout."
    return behind, ProcessLost(said, -signal.SIGTERM, remedy)


def _who(ranks: Sequence[_Rank], count: int) -> str:
    if len(ranks) == count:
        return "its process" if count == 1 else f"every rank of {count}"
    return f"{' and '.join(f'rank {rank.number}' for rank in ranks)} of {count}"
