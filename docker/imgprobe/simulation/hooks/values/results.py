"""Decides whether an operation's result is computed, worked out from tiles, or made up."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import native
from . import contents, on_cpu
from .contents import CPU, DOUBTFUL, INVENTED, REAL, SMALL, is_float, is_whole, tensors_in
from .operators import COPIES, NEW_ZEROS, Call

# Arithmetic on made-up floats is not worth much time.
_MOST_MADE_UP_FLOATS = 2**11
_MOST_FLOATS = {REAL: SMALL, DOUBTFUL: min(SMALL, 2**16), INVENTED: _MOST_MADE_UP_FLOATS}
# The most that is computed of floats that count, and of random numbers, comparisons of floats and made-up indexes.
_MOST_SLOW_ELEMENTS = 2**24
_MOST_BYTES = 2**28

_ZEROS = {*NEW_ZEROS, "zero_", "_foreach_zero_"}
_ONES = {"ones", "ones_like", "new_ones"}
_FILLS = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "fill_": "value"}
_SCATTERS = {"scatter", "scatter_add", "index_put", "_index_put_impl", "index_add", "masked_fill"}
_GATHERS = {"index", "index_select", "gather", "take", "embedding"}
_COUNTING = {
    *("_to_copy", "clone", "copy", "cat", "stack", "where", "add", "sub", "mul", "sum", "mean", "cumsum", "histc"),
    *("arange", "eye", "tril", "triu", "sort", "topk", "max", "min", "amax", "amin", "clamp"),
    *_SCATTERS,
    *_GATHERS,
}
_SELECTIONS = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "multinomial"}
_EXTREMES = {
    "any": torch.any,
    "all": torch.all,
    "max": torch.max,
    "amax": torch.max,
    "min": torch.min,
    "amin": torch.min,
}
# The logarithm of a sum is more than any of its terms, so a cross entropy is positive.
_BOUNDS = {"sum": (8.0, 32.0), "_log_softmax": (-9.0, -0.5), "rand": (0.001, 0.996), "rand_like": (0.001, 0.996)}


def give_values(call: Call) -> None:
    operator, outputs = call.operator, call.outputs
    if operator.name not in NEW_ZEROS:
        contents.stop_expecting_kernel()
    origin, largest, only_floats, is_mostly_made_up = REAL, 0, True, False
    for tensor in call.sources:
        if count := tensor.numel():
            held = contents.of(tensor)
            if held.origin > origin:
                origin = held.origin
            if count > largest:
                largest = count
            if held.origin == INVENTED and not held.is_discrete:
                # A later source may be scattered into counts.
                is_mostly_made_up |= count > (_MOST_MADE_UP_FLOATS if tensor is call.sources[0] else SMALL)
    for tensor in outputs:
        largest, only_floats = max(largest, tensor.numel()), only_floats and is_float(tensor.dtype)
    is_cheap = largest <= (_MOST_FLOATS[origin] if only_floats else SMALL)
    if origin != REAL and operator.name == "where" and _choose(call, origin):
        return
    if is_mostly_made_up and only_floats:
        # Most of a training step ends here.
        if operator.name not in COPIES or not _copy_tile(call):
            _invent(call)
    elif origin == INVENTED and (operator.is_product or _selects_from_tile(call)):
        # Sums of products of made-up values would grow with each layer, and would favour the same few experts.
        _invent(call)
    elif operator.name in _ZEROS and all(map(is_whole, outputs)):
        _fill(call, origin)
    elif is_cheap:
        if not _compute(call, origin):
            _invent(call)
    elif not (_fill(call, origin) or _from_tiles(call, origin, exactly=True)):
        is_computed = _is_worth_computing(call, only_floats) and _compute(call, origin)
        if not is_computed and not _from_tiles(call, INVENTED, exactly=False):
            _invent(call)
    if operator.name in NEW_ZEROS:
        contents.expect_kernel(outputs[0])


def _choose(call: Call, origin: int) -> bool:
    """Take each value from one of two tensors. Rejection sampling, as in trunc_normal_, loops until that is done."""
    output = call.outputs[0]
    if len(call.sources) != 3 or not is_whole(output) or any(each.shape != output.shape for each in call.sources):
        return False
    if output.numel() <= SMALL:
        return _compute(call, origin)
    if not is_float(output.dtype) or any(contents.of(each).tile is None for each in call.sources):
        return False
    _set_tile(output, _pointwise_tile(call), INVENTED, False)
    return True


def _is_discrete(tensor: Any) -> bool:
    if not is_float(tensor.dtype) and (tensor.numel() <= SMALL or not contents.is_followed(tensor)):
        return True
    return contents.is_followed(tensor) and contents.of(tensor).is_discrete


def _counts(call: Call) -> bool:
    """Say whether the floats that this gives are only integers or masks in another type."""
    name = call.operator.name.removesuffix("_")
    if name in _ONES or call.operator.name in _FILLS or call.operator.name in _ZEROS:
        return True
    if name not in _COUNTING:
        return False
    given = list(tensors_in(call.args[call.operator.ignores_first :]))
    return all(map(_is_discrete, given[:1] if name in _SCATTERS else given))


def _is_worth_computing(call: Call, only_floats: bool) -> bool:
    operator, outputs = call.operator, call.outputs
    read = [] if operator.name in _GATHERS else call.sources
    if operator.is_product or operator.is_host_only:
        return False
    if any(is_float(tensor.dtype) for tensor in outputs):
        # Attention masks have four dimensions, and bytes that become floats are quantized weights.
        large = [tensor for tensor in read + outputs if tensor.numel() > _MOST_MADE_UP_FLOATS]
        if any(each.numel() > _MOST_SLOW_ELEMENTS or each.dim() > 3 for each in large) or not _counts(call):
            return False
        if only_floats and any(each.dtype in (torch.uint8, torch.int8) for each in large):
            return False
    elif operator.is_random and outputs[0].numel() > _MOST_SLOW_ELEMENTS:
        return False
    for tensor in call.sources:
        is_compared = operator.is_pointwise and is_float(tensor.dtype) and tensor.numel() <= _MOST_SLOW_ELEMENTS
        if tensor.numel() > SMALL and not is_compared and not _is_discrete(tensor):
            return False
    is_quick = operator.name in COPIES or operator.name == "arange"
    if not is_quick and any(tensor.nbytes > _MOST_BYTES for tensor in read + outputs):
        return False
    return all(map(contents.take_room, outputs))


def _compute(call: Call, origin: int) -> bool:
    counts = _counts(call)
    if not on_cpu.compute(call, origin):
        return False
    for tensor in call.outputs:
        is_discrete = counts or not is_float(tensor.dtype)
        if is_whole(tensor):
            contents.renew(tensor, origin).is_discrete = is_discrete
        else:
            held = contents.of(tensor)
            held.origin, held.is_discrete = max(held.origin, origin), held.is_discrete and is_discrete
    return True


def _set_tile(tensor: Any, tile: Any, origin: int, is_discrete: bool) -> None:
    tile = tile.to(tensor.dtype)
    if len(tile) > 1 and not is_float(tile.dtype) and bool((tile == tile[0]).all()):
        tile = tile[:1]
    if len(tile) == 1 and not tile.view(torch.uint8).any():
        tile = contents.zero(tensor.dtype)
    held = contents.clear(tensor, origin)
    held.tile, held.is_discrete = tile, is_discrete


def _fill(call: Call, origin: int) -> bool:
    """Give the outputs the one value that they have throughout, if this operation fills them."""
    name, outputs = call.operator.name, call.outputs
    if name in _ZEROS and all(map(is_whole, outputs)):
        for tensor in outputs:
            held = contents.clear(tensor)
            held.tile, held.is_discrete = contents.zero(tensor.dtype), True
        return True
    if not (name in _ONES or name in _FILLS) or not is_whole(outputs[0]):
        return False
    value = 1 if name in _ONES else on_cpu.converted(call.argument(_FILLS[name]), contents.read)
    _set_tile(outputs[0], torch.empty(1, dtype=outputs[0].dtype, device=CPU).fill_(value), origin, True)
    return True


def _is_constant(tensor: Any) -> bool:
    held = contents.of(tensor)
    return tensor.numel() == 1 or (held.tile is not None and len(held.tile) == 1 and not held.is_patched)


def _copy_tile(call: Call) -> bool:
    """A copy of made-up floats has the same values."""
    source = call.sources[0]
    held = contents.of(source)
    if not is_float(source.dtype):
        return False
    if held.tile is None or held.is_patched:
        return source.numel() <= _MOST_FLOATS[DOUBTFUL] and _compute(call, held.origin)
    contents.overwrite(call.outputs[0], held.seed + source.storage_offset(), held.bounds)
    return True


def _from_tiles(call: Call, origin: int, exactly: bool) -> bool:
    """Apply a pointwise operation or a reduction to its sources' tiles. The checks for NaN are made of these."""
    outputs, name = call.outputs, call.operator.name
    if len(outputs) != 1 or not call.sources or call.operator.is_random or not is_whole(outputs[0]):
        return False
    output, source = outputs[0], call.sources[0]
    is_constant = all(map(_is_constant, call.sources))
    if is_float(output.dtype) and not is_constant:
        return name in COPIES and _copy_tile(call)
    if exactly and not is_constant:
        if not call.operator.is_pointwise or any(contents.of(each).tile is None for each in call.sources):
            return False
        origin = INVENTED
    try:
        tile = _pointwise_tile(call) if call.operator.is_pointwise else _reduced_tile(name, source, output)
    except Exception:
        # The CPU lacks the data type.
        return False
    if tile is None or (origin == INVENTED and is_float(tile.dtype)):
        return False
    if name in ("sum", "mean") and is_float(source.dtype) and tile.any():
        # How the GPU would round so long a sum is not known.
        origin = max(origin, DOUBTFUL)
    _set_tile(output, tile, origin, output.dtype == torch.bool or all(map(_is_discrete, call.sources)))
    return True


def _pointwise_tile(call: Call) -> Any:
    if call.operator.name in COPIES:
        return contents.sample(call.sources[0]).to(call.outputs[0].dtype)
    if any(not contents.is_followed(each) and each.dim() for each in tensors_in(call.args)):
        return None
    length = 1 if all(map(_is_constant, call.sources)) else contents.TILE_LENGTH
    args, kwargs = on_cpu.converted((call.args, call.kwargs), lambda each: contents.sample(each).expand(length).clone())
    return call.function(*args, **kwargs)


def _reduced_tile(name: str, source: Any, output: Any) -> Any:
    if name in _EXTREMES:
        return _EXTREMES[name](contents.sample(source)).reshape(1)
    if name not in ("sum", "mean", "count_nonzero"):
        return None
    tile = contents.sample(source)
    mean = (tile != 0 if name == "count_nonzero" else tile).double().mean().reshape(1)
    return (mean if name == "mean" else mean * (source.numel() // max(output.numel(), 1))).to(output.dtype)


def _selects_from_tile(call: Call) -> bool:
    if call.operator.name not in _SELECTIONS or not is_float((source := call.sources[0]).dtype):
        return False
    return bool(source.numel() > _MOST_MADE_UP_FLOATS and contents.of(source).tile is not None)


def _bounds_of(call: Call) -> tuple[float, float]:
    """Random numbers are drawn from within their distribution."""
    name, (low, high) = call.operator.name, contents.PLAUSIBLE
    if name == "normal_":
        start, width = call.argument("mean"), call.argument("std")
    elif name == "uniform_":
        start, width = call.argument("from"), call.argument("to") - call.argument("from")
    else:
        return _BOUNDS.get(name, contents.PLAUSIBLE)
    return start + width * low, start + width * high


def _invent(call: Call) -> None:
    # The seed is the same on each rank, and when a forward pass is repeated to save memory.
    seed = call.operator.seed
    for tensor in call.sources[:2]:
        seed += 31 * contents.seed_of(tensor)
    if call.operator.is_random:
        seed += on_cpu.generator_state(call)
    for at, tensor in enumerate(call.updated):
        contents.change(tensor, seed + at)
    for at, tensor in enumerate(call.replaced):
        contents.overwrite(tensor, seed + at, _bounds_of(call))
    if call.operator.name in _SELECTIONS and call.replaced and call.replaced[-1].dtype == torch.int64:
        _invent_selection(call, seed)


def _invent_selection(call: Call, seed: int) -> None:
    source, indexes = call.sources[0], call.replaced[-1]
    dim = -1 if call.operator.name == "multinomial" else call.argument("dim")
    if dim is None and call.operator.name in ("max", "min", "median"):
        return
    choices = source.numel() if dim is None or not source.dim() else source.shape[dim]
    if call.operator.name == "topk":
        note_routing()
    spread(indexes, choices, dim if dim is not None and indexes.dim() == source.dim() > 0 else None, seed)


@functools.cache
def note_routing() -> None:
    native.record("routing", "")


def spread(indexes: Any, choices: int, dim: int | None, seed: int = 0) -> None:
    """Make up indexes that differ along `dim`, and that take each of the choices equally often."""
    if not 0 < indexes.numel() <= _MOST_SLOW_ELEMENTS or not contents.take_room(indexes):
        return
    memory = contents.writable(indexes)
    memory = memory.unsqueeze(-1) if dim is None else memory.movedim(dim, -1)
    width = memory.shape[-1]
    # The rows of a sort each have every index, and must still begin with different ones.
    starts = torch.arange(memory.numel() // width, device=CPU) * (width if width < choices else 1)
    if memory.numel() < choices:
        starts += seed % choices
    memory.copy_(((starts[:, None] + torch.arange(width, device=CPU)) % choices).view(memory.shape))
    held = contents.of(indexes)
    held.origin, held.is_discrete = INVENTED, True


def copy_to_host(source: Any, target: Any) -> None:
    """The host's copy of a tile takes memory, so beyond a limit only its first values are written."""
    contents.note_read(source)
    tile = contents.of(source).tile
    is_shard = contents.HAS_STAND_INS and is_float(contents.of(source).dtype) and source.numel() > SMALL
    if tile is None or (not is_shard and contents.take_room(target)):
        target.copy_(contents.read(source))
    elif tile is not contents.zero(source.dtype):
        native.note_made_up_read(False)
        if target.is_contiguous():
            target.view(-1)[: contents.TILE_LENGTH].copy_(contents.sample(source))
