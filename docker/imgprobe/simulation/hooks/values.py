"""Gives torch's small operations real values, so that the sizes, counts and routes that the host reads are sane.

Each operation takes its CUDA path, which the simulator checks. The CPU then writes the result into the same memory.
A result that is not computed is zeros. It is marked as made up, and so is all that is computed from it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import graphs, native

# With 16 bytes an element, this is the most that the native library copies.
_MOST_ELEMENTS = 2**20
# Arithmetic on made-up floats is not worth much time.
_MOST_MADE_UP_FLOATS = 2**16
_MOST_FOR_A_SHAPE = 2**26
_MADE_UP = -1

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_WITHOUT_VALUES = {"set_", "resize_", "resize_as_", "record_stream", "is_pinned", "_unsafe_view", "is_set_to"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
_USE_ONLY_THE_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COMPARISONS = {"equal", "allclose"}
_COLLECTIVES = {"c10d", "_c10d_functional"}
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Operator:
    name: str
    namespace: str
    has_values: bool
    has_dynamic_shape: bool
    is_random: bool
    written: tuple[tuple[int, str], ...]
    """The positions and names of the arguments that it changes."""


@functools.cache
def _describe(function: Any) -> _Operator:
    namespace, _, name = function._schema.name.partition("::")
    arguments = enumerate(function._schema.arguments)
    return _Operator(
        name,
        namespace,
        has_values=not (function.is_view or torch.Tag.inplace_view in function.tags or name in _WITHOUT_VALUES),
        has_dynamic_shape=torch.Tag.dynamic_output_shape in function.tags and name not in _INDEXING,
        is_random=torch.Tag.nondeterministic_seeded in function.tags,
        written=tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write),
    )


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _tensors(each)


def _on_device(value: Any) -> list[Any]:
    return [each for each in _tensors(value) if type(each) in _PLAIN and each.is_cuda and each.layout == torch.strided]


def _on_host(value: Any) -> Any:
    """Return the argument that the CPU's operation takes. A tensor is a view of the same memory."""
    if isinstance(value, (list, tuple)):
        return [_on_host(each) for each in value]
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=value.dtype, device=_CPU).set_(
        same, value.storage_offset(), value.shape, value.stride()
    )
    return view.conj() if value.is_conj() else view


def _call_on_host(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*_on_host(args), **{name: _on_host(value) for name, value in kwargs.items()})


def _is_real(tensor: Any) -> bool:
    """A storage is stamped when it is written. A kernel from outside torch may have written anywhere since."""
    return bool(getattr(tensor.untyped_storage(), "_imgtool_stamp", 0) == native.unfollowed_launches())


def _is_whole(tensor: Any) -> bool:
    return bool(tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes())


def _stamp(tensors: list[Any], is_real: bool) -> None:
    for tensor in tensors:
        if not is_real:
            tensor.untyped_storage()._imgtool_stamp = _MADE_UP
        elif _is_whole(tensor):
            tensor.untyped_storage()._imgtool_stamp = native.unfollowed_launches()


def _clear(tensors: list[Any]) -> None:
    for tensor in tensors:
        if storage := tensor.untyped_storage():
            native.clear_memory(storage.data_ptr(), storage.nbytes())


def _note_read(tensors: list[Any]) -> None:
    for tensor in tensors:
        if not _is_real(tensor):
            native.note_made_up_read(tensor.dtype != torch.bool and not tensor.is_floating_point())


def _call_on_device(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    native.begin_operation()
    try:
        return function(*args, **kwargs)
    except Exception:
        if native.end_operation():
            native.note_made_up_read(True)
        raise
    finally:
        native.end_operation()


@contextlib.contextmanager
def _seeded_like(generator: Any) -> Iterator[None]:
    """Equal CUDA generators give equal values, and the CPU's own sequence is not disturbed."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _compute(function: Any, args: Any, kwargs: dict[str, Any], result: Any, device: Any) -> bool:
    """Write the CPU's result over the GPU's, and return whether there was one."""
    operator = _describe(function)
    seeding: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if operator.is_random:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        seeding = _seeded_like(given[0] if given else torch.cuda.default_generators[device.index])
    try:
        with seeding:
            computed = _call_on_host(function, args, kwargs)
        for target, value in zip(_tensors(result), _tensors(computed), strict=False):
            if target.numel() and target.data_ptr() != value.data_ptr():
                _on_host(target).copy_(value)
    except Exception:
        # The CPU lacks the operation or the data type, or refuses a made-up index.
        return False
    return True


def _record(function: Any, args: Any, kwargs: dict[str, Any], result: Any, new: list[Any], device: Any) -> None:
    """Leave the operation for the graph's replays. Its results count as made up, since their inputs may then be."""
    args, result, new = _on_host(args), _on_host(result), _on_host(new)
    kwargs = {name: _on_host(value) for name, value in kwargs.items()}

    def compute_or_clear() -> None:
        if not _compute(function, args, kwargs, result, device):
            _clear(new)

    graphs.record(compute_or_clear)


def _run(function: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    operator = _describe(function)
    result = _call_on_device(function, args, kwargs)
    returned = _on_device(result)
    if not inputs and not returned:
        return result
    is_capturing = torch.cuda.is_current_stream_capturing()
    if operator.name in _ALLOCATIONS:
        if is_capturing:
            graphs.record(functools.partial(_clear, _on_host(returned)))
        _clear(returned)
        _stamp(returned, True)
        return result
    written = _on_device([args[at] if at < len(args) else kwargs.get(name) for at, name in operator.written])
    storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    new = [tensor for tensor in returned if tensor.untyped_storage().data_ptr() not in storages]
    outputs = [*written, *new]
    sources = inputs
    if operator.name in _OVERWRITES or operator.name in _USE_ONLY_THE_SHAPE:
        sources = _on_device(args[1:])
    is_real = all(map(_is_real, sources))
    if not outputs and not is_capturing:
        _note_read(sources)
    largest = max(tensor.numel() for tensor in (*inputs, *returned))
    only_made_up_floats = not is_real and outputs and all(tensor.is_floating_point() for tensor in outputs)
    limit = _MOST_MADE_UP_FLOATS if only_made_up_floats else _MOST_ELEMENTS
    if operator.name == "_local_scalar_dense":
        return result
    device = (inputs or returned)[0].device
    if is_capturing and largest <= limit:
        _record(function, args, kwargs, result, new, device)
    elif is_capturing:
        graphs.record(functools.partial(_clear, _on_host(new)))
    computed = largest <= limit and not is_capturing and _compute(function, args, kwargs, result, device)
    if not computed:
        _clear(new)
        if not outputs and not is_capturing:
            native.note_made_up_read(not inputs[-1].is_floating_point())
    _stamp(outputs, is_real and computed)
    return result


def _run_for_shape(function: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """The CUDA path would read a count from a kernel that did not run, so only the CPU's is taken."""
    is_real = all(map(_is_real, inputs))
    if not is_real:
        native.note_made_up_read(_describe(function).has_dynamic_shape)
    result = _call_on_host(function, args, kwargs)
    if isinstance(result, bool):
        return result
    moved = [_call_on_device(each.to, (inputs[0].device,), {}) for each in _tensors(result)]
    for tensor in moved:
        _stamp([tensor], is_real and tensor.numel() <= _MOST_ELEMENTS)
    return moved[0] if isinstance(result, torch.Tensor) else tuple(moved)


def _without_masks(indices: Any) -> list[Any]:
    """Replace each mask by the positions that it selects, as torch does."""
    expanded = []
    for index in indices:
        if _on_device(index) and index.dtype == torch.bool and index.dim():
            expanded += _run_for_shape(torch.ops.aten.nonzero.default, (index,), {}, [index]).unbind(1)
        else:
            expanded.append(index)
    return expanded


def _run_collective(function: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """The native library exchanges the values. The other ranks' are taken to be as real as this one's."""
    is_real = all(_is_real(tensor) and tensor.numel() <= _MOST_ELEMENTS for tensor in inputs)
    result = _call_on_device(function, args, kwargs)
    _stamp([*inputs, *_on_device(result)], is_real)
    return result


def _run_custom(mode: Any, function: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """A custom operator may be made of torch's own, as FSDP's are. Those get values if the mode stays on."""
    cuda = torch._C.DispatchKey.CUDA
    if not inputs or not function.has_kernel_for_dispatch_key(cuda):
        return function(*args, **kwargs)
    with mode:
        return function.redispatch(torch._C.DispatchKeySet(cuda), *args, **kwargs)


def _dispatch(mode: Any, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
    kwargs = kwargs or {}
    if not isinstance(function, torch._ops.OpOverload):
        return function(*args, **kwargs)
    if any(kind not in _PLAIN for kind in types):
        # A subclass such as DTensor turns the operation into ones on plain tensors, which come back here.
        is_traced = any(kind.__module__.startswith("torch._subclasses") for kind in types)
        return function(*args, **kwargs) if is_traced else NotImplemented
    operator = _describe(function)
    if not operator.has_values:
        return function(*args, **kwargs)
    inputs = _on_device((args, tuple(kwargs.values())))
    if operator.namespace in _COLLECTIVES:
        return _run_collective(function, args, kwargs, inputs)
    if operator.namespace != "aten":
        return _run_custom(mode, function, args, kwargs, inputs)
    if inputs and not torch.cuda.is_current_stream_capturing():
        needs_values = operator.has_dynamic_shape or operator.name in _COMPARISONS
        if needs_values and not operator.written and all(each.numel() <= _MOST_FOR_A_SHAPE for each in inputs):
            return _run_for_shape(function, args, kwargs, inputs)
        if operator.name in _INDEXING:
            args = (args[0], _without_masks(args[1]), *args[2:])
            inputs = _on_device(args)
    return _run(function, args, kwargs, inputs)


class _Values(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


# A method in the class's body would be wrapped in a way that imports torch._dynamo, which takes seconds.
_Values.__torch_dispatch__ = _dispatch
# torch 2.9 crashes if its stack has the only reference to a mode that is popped.
_MODE = _Values()


def _print_from_host() -> None:
    """torch turns modes off while it prints, and would then loop over a count that no kernel wrote."""
    format_values = torch._tensor_str._tensor_str

    def format_on_host(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if _on_device(tensor):
            _note_read([tensor])
            tensor = _on_host(tensor)
        return format_values(tensor, *args, **kwargs)

    torch._tensor_str._tensor_str = format_on_host


def _follow_into_threads() -> None:
    """A mode belongs to one thread. Autograd carries it into its own threads, and Python does not."""
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def bootstrap_with_values(self: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(_MODE)
        try:
            bootstrap(self)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    thread._bootstrap_inner = bootstrap_with_values


def install() -> None:
    if torch.version.cuda:
        _MODE.__enter__()
        graphs.install()
        _print_from_host()
        _follow_into_threads()


def hide_from_dynamo() -> None:
    _Values.__torch_dispatch__ = torch._dynamo.disable(_dispatch)
