"""Makes up the results of kernels that are not torch's own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from .. import native
from . import contents, on_cpu, results
from .contents import INVENTED, is_float, on_device

_ROUTER = re.compile(r"top_?k|rout(e|ing)|gating", re.IGNORECASE)
_TOKEN_COUNTER = re.compile(r"num_(sampled|accepted)")
_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint32)
_MOST_EXPERTS_OF_A_TOKEN = 64


def note_kernel(name: str, given: Sequence[Any], updated: Sequence[Any], replaced: Sequence[Any] = ()) -> None:
    """`given` has all the tensors that the kernel took."""
    with contents.unobserved():
        tensors = [on_device(each) for each in (given, updated, replaced)]
        if torch.cuda.is_current_stream_capturing():
            later = [[contents.stand_in(tensor) for tensor in each] for each in tensors]
            contents.at_each_replay(lambda: _write(name, *later))
        _write(name, *tensors)


def _write(name: str, given: list[Any], updated: list[Any], replaced: list[Any]) -> None:
    contents.stop_expecting_kernel()
    seed = sum(map(contents.seed_of, given[:1] + updated[:1])) * 31 + 1
    for at, tensor in enumerate(updated):
        if not contents.is_known(tensor):
            contents.overwrite(tensor, seed + at)
            continue
        held = contents.of(tensor)
        if is_float(tensor.dtype) and tensor.numel() <= contents.SMALL and (held.tile is None or held.is_patched):
            # A running maximum begins at minus infinity.
            on_cpu.make_finite(contents.memory_of(tensor))
        contents.change(tensor, seed + at)
    for at, tensor in enumerate(replaced):
        contents.overwrite(tensor, seed + at + tensor.nbytes)
    if _ROUTER.search(name):
        for indexes in updated:
            _choose_experts(indexes, given)
    if _TOKEN_COUNTER.search(name) and updated and updated[0].dtype in _INDEX_TYPES:
        # An inference engine steps until it has enough tokens, so it would wait for ever on a count of none.
        contents.writable(updated[0]).fill_(1)


def _choose_experts(indexes: Any, given: list[Any]) -> None:
    """A router takes each token's score for each expert, and gives a few indexes for each token."""
    if indexes.dtype not in _INDEX_TYPES or indexes.dim() != 2 or indexes.shape[1] > _MOST_EXPERTS_OF_A_TOKEN:
        return
    tokens, chosen = indexes.shape
    scores = [each for each in given if is_float(each.dtype) and each.dim() == 2 and len(each) == tokens]
    if widths := [each.shape[1] for each in scores if each.shape[1] > chosen]:
        results.note_routing()
        results.spread(indexes, min(widths), -1)


def note_routing(routing: Any, experts: int, chosen: int) -> None:
    """Fill a router's result, which has a flag or a bit for each expert, or the indexes of the chosen ones."""
    with contents.unobserved():
        if torch.cuda.is_current_stream_capturing():
            later = contents.stand_in(routing)
            contents.at_each_replay(lambda: _route(later, experts, chosen))
        _route(routing, experts, chosen)


def _route(routing: Any, experts: int, chosen: int) -> None:
    results.note_routing()
    if routing.dtype in _INDEX_TYPES and routing.shape[-1] == chosen:
        results.spread(routing, experts, -1)
    elif routing.dtype in (torch.bool, torch.uint8) and routing.numel() and contents.take_room(routing):
        tokens = routing.numel() // routing.shape[-1]
        indexes = torch.arange(tokens * chosen, device=contents.CPU).view(*routing.shape[:-1], chosen) % experts
        memory = contents.writable(routing).zero_()
        if routing.shape[-1] == experts:
            memory.scatter_(-1, indexes, 1)
        else:
            memory.scatter_add_(-1, indexes // 8, (1 << indexes % 8).to(torch.uint8))
        held = contents.of(routing)
        held.origin, held.is_discrete = INVENTED, True


def run_custom(mode: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A custom operator may be made of torch's own, as FSDP's are. Those get values if the mode stays on."""
    with torch._C.DisableTorchFunction():
        inputs = on_device((args, tuple(kwargs.values())))
    if not inputs or not torch._C._dispatch_has_kernel(function.name()):
        return function(*args, **kwargs)
    schema, launches = function._schema, native.unfollowed_launches()
    with mode:
        result = function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
    if native.unfollowed_launches() != launches:
        named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        written = [named.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        is_router = _ROUTER.search(schema.name)
        note_kernel(schema.name, inputs, [written, result if is_router else None])

    def defined(value: Any, kind: Any) -> Any:
        """C++ may leave a list's tensor undefined, which reaches Python as None and cannot be handed back."""
        if not isinstance(value, list) or str(kind.type) != "List[Tensor]":
            return value
        return [inputs[0].new_empty(0) if each is None else each for each in value]

    if len(schema.returns) > 1:
        return tuple(map(defined, result, schema.returns))
    return defined(result, schema.returns[0]) if schema.returns else result
