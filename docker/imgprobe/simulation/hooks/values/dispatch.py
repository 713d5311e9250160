"""The dispatch mode that sees each of torch's operations, and takes its CUDA path before it is given values."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import attention, graphs, memory, native, overdraft
from . import collectives, contents, foreign, on_cpu, results
from .contents import INVENTED, REAL, SMALL, is_float, on_device, tensors_in
from .operators import COPIES, INDEXING, Call, Operator, describe

_MOST_FOR_A_SHAPE = 2**26
# native/copies.c has the same limit.
_LARGEST_UPLOAD = 2**28
_META = torch.device("meta")
_note_attention = functools.cache(attention.note_operation)


class _ReadItsOwnKernel(Exception):
    """An operation failed after it read back a value that no kernel had written."""


def _call_on_device(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    native.begin_operation(True)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        is_too_large = isinstance(error, torch.OutOfMemoryError)
        if native.end_operation() & native.READ_ITS_OWN_KERNEL:
            if not is_too_large:
                raise _ReadItsOwnKernel from error
            native.note_made_up_read(True)
        if not (is_too_large and overdraft.is_allowed()):
            raise
        native.begin_operation(True)
        return overdraft.retry(function, args, kwargs)
    finally:
        if native.end_operation() & native.MEMORY_PEAKED:
            memory.note_peak()


def _written(operator: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return the arguments that are updated, and those that are overwritten."""
    updated: list[Any] = []
    replaced: list[Any] = []
    for at, name in operator.written:
        kind = replaced if name in operator.outs or (operator.ignores_first and not at) else updated
        kind += on_device([args[at] if at < len(args) else kwargs.get(name)])
    return updated, replaced


def _describe_call(
    function: Any, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any, inputs: list[Any]
) -> Call | None:
    """Return None if the operation has nothing to do with the GPU."""
    updated, replaced = _written(operator, args, kwargs) if operator.written else ([], [])
    returned = on_device((result,)) if operator.returns_new else []
    if not inputs and not returned:
        return None
    sources = inputs
    if operator.ignores_first or operator.outs:
        given = [value for name, value in kwargs.items() if name not in operator.outs]
        sources = on_device((args[operator.ignores_first :], given))
        # In `torch.add(x, y, out=x)`, x is updated.
        read = {id(tensor) for tensor in sources}
        updated += [tensor for tensor in replaced if id(tensor) in read]
        replaced = [tensor for tensor in replaced if id(tensor) not in read]
    for tensor in returned:
        storage = tensor.untyped_storage()
        if not contents.is_known(tensor) or all(each.untyped_storage() is not storage for each in inputs):
            if not contents.is_whole(tensor):
                contents.allocate(tensor)
            replaced.append(tensor)
    return Call(function, operator, args, kwargs, result, (inputs or returned)[0].device, sources, updated, replaced)


def _capture(call: Call) -> None:
    """Leave the operation for the graph's replays."""
    for tensor in call.outputs:
        contents.change(tensor, 0)
    stand_ins = {id(tensor): contents.stand_in(tensor) for tensor in on_device((call.args, call.result))}
    stand_ins |= {id(tensor): contents.stand_in(tensor) for tensor in on_device(call.kwargs.values())}
    parts = (call.args, call.kwargs, call.result, call.sources, call.updated, call.replaced)
    args, kwargs, result, *tensors = on_cpu.converted(parts, lambda tensor: stand_ins[id(tensor)])
    later = Call(call.function, call.operator, args, kwargs, result, call.device, *tensors)
    contents.at_each_replay(functools.partial(results.give_values, later))


def _allocate(tensor: Any) -> None:
    contents.allocate(tensor)
    if torch.cuda.is_current_stream_capturing():
        contents.at_each_replay(functools.partial(contents.overwrite, contents.stand_in(tensor), tensor.nbytes))


def _run(function: Any, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    try:
        result = _call_on_device(function._op, args, kwargs)
    except _ReadItsOwnKernel:
        return _run_on_host(function, args, kwargs, inputs)
    if operator.allocates:
        for tensor in on_device([result]):
            _allocate(tensor)
        return result
    if inputs and operator.name == "_local_scalar_dense":
        contents.note_read(args[0])
        return contents.read(args[0]).item()
    call = _describe_call(function, operator, args, kwargs, result, inputs)
    if call is None:
        return result
    if operator.is_product:
        _note_attention(function)
    is_capturing = torch._C._cuda_isCurrentStreamCapturing()
    if call.updated or call.replaced:
        (_capture if is_capturing else results.give_values)(call)
    elif operator.name in COPIES or operator.name == "_foreach_copy_":
        sources, targets = (args[1], args[0]) if operator.ignores_first else (args[0], result)
        for source, target in zip(tensors_in(sources), tensors_in(targets), strict=True):
            if is_capturing:
                contents.at_each_replay(functools.partial(results.copy_to_host, contents.stand_in(source), target))
            elif source.is_cuda and target.is_cpu:
                results.copy_to_host(source, target)
    return result


def _on_gpu(value: Any, device: Any, origin: int) -> Any:
    """Allocate what the GPU's operation would return. A meta tensor's values are made up."""
    if isinstance(value, (list, tuple)):
        return tuple(_on_gpu(each, device, origin) for each in value)
    if not isinstance(value, torch.Tensor):
        return value
    tensor = _call_on_device(torch.empty_like, (value,), {"device": device})
    if value.is_meta or not contents.take_room(tensor):
        contents.overwrite(tensor, tensor.nbytes)
    else:
        contents.memory_of(tensor).copy_(value)
        contents.renew(tensor, origin).is_discrete = not is_float(tensor.dtype)
    return tensor


def _run_on_host(
    function: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any], *, for_shapes: bool = False
) -> Any:
    """Take the CPU's path alone, where the CUDA path would read what a kernel wrote, or needs an absent library."""
    operator = describe(function)
    outs = [kwargs[name] for _, name in operator.written if name in operator.outs]
    origin = contents.origin_of([tensor for tensor in inputs if not any(tensor is out for out in outs)])

    def convert(tensor: Any) -> Any:
        if for_shapes:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)
        return contents.read(tensor).clone() if operator.written else contents.read(tensor)

    host_args, host_kwargs = on_cpu.converted((args, kwargs), convert, _META if for_shapes else contents.CPU)
    try:
        computed = function(*host_args, **host_kwargs)
    except Exception:
        if origin != REAL and not for_shapes:
            native.note_made_up_read(True)
        raise
    if not operator.written:
        return _on_gpu(computed, inputs[0].device, origin)
    targets = [args[at] if at < len(args) else kwargs[name] for at, name in operator.written]
    for target, value in zip(targets, tensors_in(computed), strict=True):
        _call_on_device(target.resize_, (value.shape,), {})
        if value.is_meta:
            contents.overwrite(target, 0)
        else:
            contents.writable(target).copy_(value)
            held = contents.renew(target) if contents.is_whole(target) else contents.of(target)
            held.origin = max(held.origin, origin)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _run_for_shape(function: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """The size of the result, or the result itself, is a value that the host reads."""
    name = describe(function).name
    deciding = on_device([args[1]]) if name == "masked_select" else on_device(args)
    origin = contents.origin_of(deciding)
    if origin != REAL:
        native.note_made_up_read(name not in ("equal", "allclose"))
    if name == "allclose" and origin == INVENTED:
        # The program compares two ways to compute one thing.
        return True
    if name == "equal" and args[0].numel() > SMALL and all(contents.of(each).tile is not None for each in inputs):
        return args[0].shape == args[1].shape and bool((contents.sample(args[0]) == contents.sample(args[1])).all())
    if any(each.numel() > _MOST_FOR_A_SHAPE * (4 if each.dtype == torch.bool else 1) for each in inputs):
        native.note_made_up_read(True)
        return _run(function, describe(function), args, kwargs, inputs)
    return _run_on_host(function, args, kwargs, inputs)


def _run_library(function: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """A made-up matrix may be singular, so it gets made-up results with a status of zero."""
    name = describe(function).name
    if name == "_linalg_check_errors":
        is_real = contents.origin_of(inputs) == REAL
        return function(contents.read(args[0]), *args[1:], **kwargs) if is_real else None
    is_large = any(tensor.numel() > SMALL for tensor in inputs)
    if is_large or contents.origin_of(inputs) != REAL or torch.cuda.is_current_stream_capturing():
        try:
            return _run_on_host(function, args, kwargs, inputs, for_shapes=True)
        except NotImplementedError:
            # torch cannot work out this operator's shapes without values.
            pass
    return _run_on_host(function, args, kwargs, inputs)


def _without_masks(indices: Any) -> list[Any]:
    """Replace each mask by the positions that it selects, as torch does."""
    expanded = []
    for index in indices:
        if on_device([index]) and index.dtype in (torch.bool, torch.uint8) and index.dim():
            expanded += _run_for_shape(torch.ops.aten.nonzero.default, (index,), {}, [index]).unbind(1)
        else:
            expanded.append(index)
    return expanded


def _run_builtin(function: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if operator.namespace in collectives.NAMESPACES:
        return collectives.run(function, args, kwargs)
    inputs = on_device((args, tuple(kwargs.values())) if kwargs else args)
    if inputs and operator.is_host_only:
        return _run_library(function, args, kwargs, inputs)
    if inputs and (operator.needs_values or operator.name in INDEXING) and not torch.cuda.is_current_stream_capturing():
        if operator.needs_values:
            return _run_for_shape(function, args, kwargs, inputs)
        args = (args[0], _without_masks(args[1]), *args[2:])
        inputs = on_device((args, tuple(kwargs.values())))
    return _run(function, operator, args, kwargs, inputs)


def _with_values(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _MODE:
            return function(*args, **kwargs)

    return call


def _dispatch(mode: Any, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
    kwargs = kwargs or {}
    if not isinstance(function, torch._ops.OpOverload):
        if "rng" in function.__name__ and all(type(each) is torch.Tensor for each in tensors_in(args)):
            # Such a higher-order operator sets a generator and calls the operator that it is given, as for a DTensor.
            args = [_with_values(each) if isinstance(each, torch._ops.OpOverload) else each for each in args]
        return function(*args, **kwargs)
    if types and not all(map(contents.is_plain, types)):
        # A subclass such as DTensor turns the operation into ones on plain tensors, which come back here.
        is_traced = any(kind.__module__.startswith("torch._subclasses") for kind in types)
        return function(*args, **kwargs) if is_traced else NotImplemented
    operator = describe(function)
    if operator.namespace == "_c10d_functional" and collectives.may_use_gloo(args):
        with mode:
            return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if operator.is_composite:
        with mode, torch._C.DisableTorchFunction():
            return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if operator.has_values and operator.namespace != "aten" and operator.namespace not in collectives.NAMESPACES:
        return foreign.run_custom(mode, function, args, kwargs)
    with torch._C.DisableTorchFunction():
        if operator.is_view:
            return function._op(*args, **kwargs)
        if operator.has_values:
            return _run_builtin(function, operator, args, kwargs)
        if operator.name == "lift_fresh" and on_device(args):
            _adopt(args[0])
        return _call_without_values(function, args, kwargs)


def _adopt(tensor: Any) -> None:
    """torch.tensor() has copied the host's values with modes turned off."""
    is_kept = tensor.numel() <= SMALL or (not is_float(tensor.dtype) and contents.take_room(tensor))
    if is_kept and tensor.nbytes <= _LARGEST_UPLOAD:
        contents.renew(tensor).is_discrete = not is_float(tensor.dtype)
    else:
        contents.overwrite(tensor, 0)


def _call_without_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A kernel that one of these launches, as an assertion does, writes to no tensor."""
    native.begin_operation(False)
    try:
        return function(*args, **kwargs)
    finally:
        native.end_operation()


class _Values(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


# A method in the class's body would be wrapped in a way that imports torch._dynamo, which takes seconds.
_Values.__torch_dispatch__ = _dispatch
# torch 2.9 crashes if its stack has the only reference to a mode that is popped.
_MODE = _Values()


def _printed_part(tensor: Any) -> Any:
    """Shorten each long dimension of a large tensor, of which torch prints only the ends."""
    if tensor.numel() <= contents.SMALL or contents.of(tensor).tile is None:
        return tensor
    options = torch._tensor_str.PRINT_OPTS
    sizes = [2 * options.edgeitems + 1] * tensor.dim()
    sizes[tensor.shape.index(max(tensor.shape))] = min(options.threshold, contents.SMALL) + 1
    return tensor[tuple(map(slice, sizes))]


def _print_from_host() -> None:
    """torch turns modes off while it prints, and would then loop over a count that no kernel wrote."""
    format_values = torch._tensor_str._tensor_str

    def format_on_host(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if on_device([tensor]):
            contents.note_read(tensor)
            tensor = contents.read(_printed_part(tensor))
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
    """torch._dynamo.disable does the same, with checks that cost a twentieth of a step."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def hidden(mode: Any, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        before = set_eval_frame(None)
        try:
            return _dispatch(mode, function, types, args, kwargs)
        finally:
            set_eval_frame(before)

    torch._dynamo.eval_frame.skip_code(hidden.__code__)
    _Values.__torch_dispatch__ = hidden
