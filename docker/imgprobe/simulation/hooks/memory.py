"""Tells native/allocations.c what torch's allocations are for, and reports them with the Python line at their peak."""

from __future__ import annotations

import atexit
import os
import pickle
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from . import native, places

# native/allocations.c has the same numbers.
_WEIGHTS, _GRADIENTS, _OPTIMIZER = 1, 2, 3
_MOST_TRACED = 50_000
_WANTS_SNAPSHOT = "IMGTOOL_SIMULATION_SNAPSHOT" in os.environ

_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_stacks: dict[int, tuple[places.Place, ...]] = {}
_recorded: dict[int, int] = {}
_named_at = 0
_steps_to_watch = 0


def _name(value: Any, use: int, depth: int = 3) -> None:
    """A subclass keeps its values in attributes, and frameworks hang shards, gradients and master weights there."""
    if isinstance(value, dict | list | tuple):
        for each in list(value.values() if isinstance(value, dict) else value) if depth else ():
            _name(each, use, depth - 1)
    if not isinstance(value, torch.Tensor):
        return
    if type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and value.is_cuda and not value.is_sparse:
        native.name_use(value.untyped_storage().data_ptr(), use)
    for name in [*vars(value), *getattr(type(value), "__slots__", ())] if depth else ():
        if isinstance(each := getattr(value, name, None), torch.Tensor):
            is_master = "main_param" in name or "master" in name
            _name(each, _GRADIENTS if "grad" in name else _OPTIMIZER if is_master else use, depth - 1)


def _name_parameters(parameters: Iterable[Any], use: int) -> None:
    for parameter in parameters:
        if parameter is not None:
            _name(parameter, use)
            if parameter.is_leaf:
                _name(parameter.grad, _GRADIENTS)


def name_uses(optimizer: Any = None) -> None:
    """An optimizer's parameters that no module has are its master weights."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        for module in list(_modules.values()):
            _name_parameters(list(module._parameters.values()), _WEIGHTS)
        if optimizer is not None:
            for group in optimizer.param_groups:
                _name_parameters(group["params"], _OPTIMIZER if _modules else _WEIGHTS)
            _name(getattr(optimizer, "state", None), _OPTIMIZER)


def note_peak() -> None:
    """The peak rises thousands of times in a first step, so most of those are only remembered."""
    global _named_at, _steps_to_watch
    if (device := native.take_new_peak()) < 0:
        return
    _stacks[device], _steps_to_watch = places.current_stack(), 3
    peak = native.peak(device)
    if peak > 1.25 * _named_at:
        _named_at = peak
        name_uses()
    if peak > 1.01 * _recorded.get(device, 0):
        _record(device)


def _record(device: int) -> None:
    _recorded[device] = native.peak(device)
    native.record_uses(device, native.field(places.describe(_stacks[device])))


def note_optimizer(optimizer: Any, ends_step: bool = False) -> None:
    """The steps just after a rise of the peak are looked at too, since they show what was kept."""
    global _steps_to_watch
    note_peak()
    if not _steps_to_watch:
        return
    name_uses(optimizer)
    if ends_step:
        _steps_to_watch -= 1
        native.end_step()
    for device in _stacks:
        _record(device)


def write_snapshot() -> None:
    if not (_WANTS_SNAPSHOT and _stacks):
        return
    snapshot = torch.cuda.memory._snapshot()
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    for entry in (*blocks, *(entry for trace in snapshot["device_traces"] for entry in trace)):
        entry["frames"] = [each for each in entry.get("frames", ()) if not each["filename"].startswith(places.HOOKS)]
    rank = os.environ.get("RANK", "")
    path = Path(os.environ["IMGTOOL_SIMULATION"], f"memory-rank{rank}.pickle" if rank.isdigit() else "memory.pickle")
    path.with_suffix(".part").write_bytes(pickle.dumps(snapshot))
    path.with_suffix(".part").rename(path)


def _finish(process: int) -> None:
    if os.getpid() == process:
        note_peak()
        name_uses()
        for device in _stacks:
            _record(device)
        write_snapshot()


def install() -> None:
    def remember(module: Any, *_: object) -> None:
        _modules[id(module)] = module

    torch.nn.modules.module.register_module_parameter_registration_hook(remember)
    atexit.register(_finish, os.getpid())
    if _WANTS_SNAPSHOT:
        record = torch.cuda.memory._record_memory_history
        torch.cuda._lazy_call(lambda: record(context="alloc", stacks="python", max_entries=_MOST_TRACED))
