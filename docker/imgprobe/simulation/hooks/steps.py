"""Counts optimizer steps, and holds the process once it has taken as many as were asked for, or has run out of memory.

One step of a job may call several optimizers, or one several times, so a step is counted once for each backward pass.
The process is held as it begins the next step, and ending.py then ends the whole command.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer

from . import graphs, memory, native, overdraft

# An optimizer makes its state in the first step, so the second needs the most memory.
_LEAST_STEPS_IF_OVERDRAWN = 2


class _Counter:
    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        """It is 0 if there is no limit."""
        self.taken = 0
        self.uses_autograd = False
        self.has_new_gradients = False

    def before_backward(self) -> None:
        self.hold_if_finished()
        self.uses_autograd = self.has_new_gradients = True

    def before_step(self, optimizer: Any) -> None:
        if not self.uses_autograd:
            self.hold_if_finished()
        memory.note_optimizer(optimizer)

    def after_step(self, optimizer: Any) -> None:
        ends_step = self.has_new_gradients or not self.uses_autograd
        memory.note_optimizer(optimizer, ends_step)
        if not ends_step:
            return
        self.has_new_gradients = False
        self.taken += 1
        if self.taken >= _LEAST_STEPS_IF_OVERDRAWN and overdraft.has_happened():
            self.wanted = self.taken
        if self.taken == self.wanted:
            memory.write_snapshot()
        native.record("step", str(self.taken), str(self.wanted))
        if self.taken == self.wanted:
            # A new hook would make torch.compile compile the model again. Old releases have no stance to set.
            with contextlib.suppress(AttributeError, RuntimeError):
                torch.compiler.set_stance("force_eager")
                torch.nn.modules.module.register_module_forward_pre_hook(self.hold_if_finished)

    def hold_if_finished(self, *_: object) -> None:
        # An optimizer may step inside a backward pass, which then goes on to recompute modules.
        if not 0 < self.wanted <= self.taken or torch._C._current_graph_task_id() != -1:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        native.record("held", "")
        threading.Event().wait()


def _as_it_runs(count: Callable[..., None], *args: Any) -> None:
    """What a CUDA graph captures happens at each replay, and not before."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        graphs.record(functools.partial(count, *args))
    else:
        count(*args)


class _Engine:
    """Every backward pass goes through this object. Megatron's pipeline calls it directly."""

    def __init__(self, engine: Any, counter: _Counter) -> None:
        self._engine = engine
        self._counter = counter

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() == -1:
            _as_it_runs(self._counter.before_backward)
        return self._engine.run_backward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def install() -> None:
    counter = _Counter(int(os.environ.get("IMGTOOL_SIMULATION_STEPS") or 0))
    optimizer.register_optimizer_step_pre_hook(lambda own, *_: _as_it_runs(counter.before_step, own))
    optimizer.register_optimizer_step_post_hook(lambda own, *_: _as_it_runs(counter.after_step, own))
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine, counter)
