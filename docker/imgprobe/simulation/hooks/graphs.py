"""Keeps the CPU's share of the work that a CUDA graph captures, and does it each time that the graph is replayed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_captured: list[Callable[[], object]] = []


def record(work: Callable[[], object]) -> None:
    """The work must hold no CUDA tensor, or the graph's memory could not be used again and the peak would rise."""
    _captured.append(work)


def install() -> None:
    graph = torch.cuda.CUDAGraph
    capture_end, replay = graph.capture_end, graph.replay

    def capture_end_with_values(self: Any) -> None:
        self._imgtool_work = _captured.copy()
        _captured.clear()
        capture_end(self)

    def replay_with_values(self: Any) -> None:
        replay(self)
        for work in getattr(self, "_imgtool_work", ()):
            work()

    graph.capture_end = capture_end_with_values
    graph.replay = replay_with_values
