"""Gives values to what a collective receives. The native library exchanges the memory, and says how real it was."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import native, overdraft
from . import contents
from .contents import HAS_STAND_INS, INVENTED, REAL, SMALL, is_float, on_device, tensors_in

NAMESPACES = ("c10d", "_c10d_functional")
# These continue the origins of contents.py, as in native/simulator.h.
_UNKNOWN, _NOT_SENT = -1, INVENTED + 1
# These give NCCL the tensors' own memory. Others copy it first or afterwards, which a graph's replay here does not do.
_IN_PLACE = {
    *("allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_"),
    *("all_reduce_", "all_gather_into_tensor", "reduce_scatter_tensor"),
}


@functools.cache
def _roles(function: Any) -> tuple[list[int], list[int]]:
    """Return the positions of the arguments that are sent, and of those that receive."""
    name = function._schema.name.partition("::")[2]
    arguments = {at: each.name for at, each in enumerate(function._schema.arguments) if "Tensor" in str(each.type)}
    outputs = [at for at, each in arguments.items() if each.startswith("out")]
    inputs = [at for at in arguments if at not in outputs]
    if name.startswith("recv") or name == "irecv":
        return [], inputs
    return inputs, outputs or (inputs if name.endswith("_") and name != "barrier" else [])


def _is_exchanged(tensor: Any) -> bool:
    if tensor.numel() <= SMALL:
        return True
    return not is_float(tensor.dtype) and contents.of(tensor).is_discrete and contents.take_room(tensor)


def may_use_gloo(args: Any) -> bool:
    """A functional collective calls another operator, which gloo.py must see."""
    return HAS_STAND_INS and any(tensor.is_cpu for tensor in tensors_in(args))


def run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    named = [*args, *(kwargs.get(each.name) for each in function._schema.arguments[len(args) :])]
    sent, received = (on_device([named[at] for at in positions]) for positions in _roles(function))
    if (sent or received) and torch.cuda.is_current_stream_capturing():
        return _capture(function, args, kwargs, sent, received)
    origin = _prepare(sent, received)
    if HAS_STAND_INS:
        from .. import gloo

        function = gloo.in_place_of(function, args, kwargs, origin != _NOT_SENT)
    result, heard = _exchange(functools.partial(overdraft.call, function, args, kwargs), origin)
    if heard > REAL and not received:
        # Nothing follows the values of the host's tensors.
        native.note_made_up_read(True)
    for tensor in received + _new_in(result, sent + received):
        is_large = tensor.numel() > SMALL and is_float(tensor.dtype)
        # Inside a group of calls, nothing has arrived yet.
        _note_arrival(tensor, (_NOT_SENT if is_large else origin) if heard == _UNKNOWN else heard)
    return result


def _prepare(sent: list[Any], received: list[Any]) -> int:
    """Put what is worth sending into memory, and return its origin."""
    # What is gathered from hundreds of ranks is far larger than what each sends.
    if not all(map(_is_exchanged, sent + received if HAS_STAND_INS else sent)):
        return _NOT_SENT
    origin = contents.origin_of(sent)
    for tensor in sent + received:
        if tensor.numel() <= SMALL or any(tensor is each for each in sent):
            contents.writable(tensor)
    return origin


def _exchange(call: Callable[[], Any], origin: int) -> tuple[Any, int]:
    """Return the call's result, and the worst origin of what it received."""
    native.begin_operation(False)
    native.exchange_origin(origin)
    try:
        result = call()
    finally:
        native.end_operation()
        heard = native.exchange_origin(_UNKNOWN)
    return result, heard


def _new_in(result: Any, given: list[Any]) -> list[Any]:
    storages = {id(tensor.untyped_storage()) for tensor in given}
    return [tensor for tensor in on_device([result]) if id(tensor.untyped_storage()) not in storages]


def _capture(function: Any, args: Any, kwargs: dict[str, Any], sent: list[Any], received: list[Any]) -> Any:
    """Leave the exchange for the graph's replays. An expert-parallel job gathers its token counts inside a graph."""
    calls = native.keep_calls()
    try:
        result, _ = _exchange(functools.partial(overdraft.call, function, args, kwargs), _NOT_SENT)
    finally:
        native.stop_keeping_calls()
    received = received + _new_in(result, sent + received)
    for tensor in received:
        contents.change(tensor, 0)
    is_in_place = function._schema.name.partition("::")[2] in _IN_PLACE
    # Every rank must decide alike, so this depends on nothing but the call.
    is_repeated = is_in_place and all(each.numel() <= SMALL and each.is_contiguous() for each in sent + received)
    later = [list(map(contents.stand_in, each)) for each in (sent, received)]
    contents.at_each_replay(functools.partial(_replay, calls if is_repeated else None, *later))
    return result


def _replay(calls: int | None, sent: list[Any], received: list[Any]) -> None:
    heard = _UNKNOWN
    if calls:
        error, heard = _exchange(functools.partial(native.replay_calls, calls), _prepare(sent, received))
        if error:
            raise RuntimeError(f"NCCL error {error} in a collective of a CUDA graph.")
    for tensor in received:
        if heard == _UNKNOWN:
            contents.change(tensor, 0)
        else:
            _note_arrival(tensor, heard)


def _note_arrival(tensor: Any, origin: int) -> None:
    if origin == _NOT_SENT:
        if contents.is_whole(tensor):
            contents.renew(tensor)
        contents.change(tensor, 0)
    elif contents.is_whole(tensor):
        contents.renew(tensor, origin).is_discrete = not is_float(tensor.dtype)
    else:
        contents.note_patch(tensor, origin)
