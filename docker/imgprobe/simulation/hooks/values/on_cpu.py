"""Computes an operation of the GPU on the CPU."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import contents
from .contents import CPU, tensors_in
from .operators import Call

_aten = torch.ops.aten


def converted(value: Any, convert: Callable[[Any], Any], device: Any = CPU) -> Any:
    """Return arguments for another device, with each of the GPU's tensors converted."""
    if isinstance(value, torch.Tensor):
        return convert(value) if contents.is_followed(value) else value
    if isinstance(value, (list, tuple)):
        return [converted(each, convert, device) for each in value]
    if isinstance(value, dict):
        return {name: converted(each, convert, device) for name, each in value.items()}
    if isinstance(value, torch.device):
        return device
    return None if isinstance(value, torch.Generator) else value


def _histc(values: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.histc(values.double(), *args, **kwargs)


def _batch_norm_backward(x: Any, grad: Any, weight: Any, *others: Any) -> Any:
    return _aten.native_batch_norm_backward(grad, x, weight, *others[:4], True, others[4], [True] * 3)


# The CPU lacks these, or lacks them for a type that the GPU has.
_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "histc": _histc,
    "cudnn_batch_norm": _aten.native_batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "cudnn_grid_sampler": lambda x, grid: _aten.grid_sampler_2d(x, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda x, grid, grad: _aten.grid_sampler_2d_backward(
        grad, x, grid, 0, 0, True, [True, True]
    ),
    "cudnn_affine_grid_generator": lambda theta, *size: _aten.affine_grid_generator(theta, size, True),
}


def generator_state(call: Call) -> int:
    given = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, torch.Generator)]
    generator = given[0] if given else torch.cuda.default_generators[call.device.index]
    return hash((generator.initial_seed(), generator.get_offset())) % 2**63


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Equal CUDA generators give equal values, and the CPU's own sequence is not disturbed."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _is_finite(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_finite, value))
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1:
        return math.isfinite(value.sum(dtype=torch.float32))
    return not isinstance(value, float) or math.isfinite(value)


def make_finite(values: Any) -> None:
    if not _is_finite(values):
        values.nan_to_num_(contents.PLAUSIBLE[0], contents.PLAUSIBLE[1], -contents.PLAUSIBLE[1])


def compute(call: Call, origin: int) -> bool:
    """Write the CPU's result over the GPU's, and return whether there was one."""
    try:
        _compute(call, origin)
    except Exception:
        # The CPU lacks the operation or the data type, or refuses a made-up index.
        return False
    return True


def _compute(call: Call, origin: int) -> None:
    written = {id(tensor): contents.writable(tensor) for tensor in call.updated}
    for tensor in call.replaced:
        written[id(tensor)] = contents.memory_of(tensor) if contents.is_whole(tensor) else contents.writable(tensor)

    def convert(tensor: Any) -> Any:
        return written[id(tensor)] if id(tensor) in written else contents.read(tensor)

    args, kwargs = converted(call.args, convert), converted(call.kwargs, convert)
    # An infinity that the program itself brings, as a mask does, is kept. One that made-up values cause is not.
    given = (args[call.operator.ignores_first :], [kwargs[name] for name in kwargs.keys() - call.operator.outs])
    stays_finite = origin == contents.INVENTED and (not call.updated or _is_finite(given))
    with _seeded(generator_state(call)) if call.operator.is_random else contextlib.nullcontext():
        computed = _EQUIVALENTS.get(call.operator.name, call.function)(*args, **kwargs)
    results = call.result if isinstance(call.result, (list, tuple)) else [call.result]
    values = computed if isinstance(computed, (list, tuple)) else [computed]
    for at, (target, value) in enumerate(zip(tensors_in(results), tensors_in(values), strict=False)):
        memory = written.get(id(target))
        if memory is None or memory is value:
            continue
        if memory.numel() == value.numel():
            memory.copy_(value.reshape(memory.shape))
        elif at:
            # What an operator saves for its backward pass differs between devices.
            memory.zero_()
        else:
            memory.copy_(value)
    if stays_finite and not _is_finite(list(written.values())) and (call.updated or _is_finite(given)):
        for memory in written.values():
            make_finite(memory)
