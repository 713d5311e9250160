"""Gives values to what a collective receives. The native library exchanges the memory, and says how real it was."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import native, overdraft
from . import contents
from .contents import HAS_STAND_INS, INVENTED, REAL, SMALL, is_float, on_device, tensors_in

NAMESPACES = ("c10d", "_c10d_functional")
# These continue the origins of contents.py, as in native/simulator.h.
_UNKNOWN, _NOT_SENT = -1, INVENTED + 1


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
    # What is gathered from hundreds of ranks is far larger than what each sends.
    is_sent = all(map(_is_exchanged, sent + received if HAS_STAND_INS else sent))
    origin = contents.origin_of(sent) if is_sent else _NOT_SENT
    for tensor in sent + received if is_sent else ():
        if tensor.numel() <= SMALL or any(tensor is each for each in sent):
            contents.writable(tensor)
    if HAS_STAND_INS:
        from .. import gloo

        function = gloo.in_place_of(function, args, kwargs, is_sent)
    native.begin_operation(False)
    native.exchange_origin(origin)
    try:
        result = overdraft.call(function, args, kwargs)
    finally:
        native.end_operation()
        heard = native.exchange_origin(_UNKNOWN)
    if heard > REAL and not received:
        # Nothing follows the values of the host's tensors.
        native.note_made_up_read(True)
    given = {id(tensor.untyped_storage()) for tensor in sent + received}
    received += [tensor for tensor in on_device([result]) if id(tensor.untyped_storage()) not in given]
    # Inside a group of calls, or a graph, nothing has arrived yet.
    is_later = heard == _UNKNOWN or torch.cuda.is_current_stream_capturing()
    for tensor in received:
        is_large = tensor.numel() > SMALL and is_float(tensor.dtype)
        _note_arrival(tensor, (_NOT_SENT if is_large else origin) if is_later else heard)
    return result


def _note_arrival(tensor: Any, origin: int) -> None:
    if origin == _NOT_SENT:
        if contents.is_whole(tensor):
            contents.renew(tensor)
        contents.change(tensor, 0)
    elif contents.is_whole(tensor):
        contents.renew(tensor, origin).is_discrete = not is_float(tensor.dtype)
    else:
        contents.note_patch(tensor, origin)
