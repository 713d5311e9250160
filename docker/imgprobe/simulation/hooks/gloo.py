"""Makes gloo's calls through the simulator's NCCL, in a job whose ranks are stood in for.

torch's own gather and scatter on NCCL take this way too, since it makes them of transfers that look like a pipeline's.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import native, world
from .values import contents

# CDLL lets other threads run while a call waits.
_nccl = ctypes.CDLL(None)
_nccl.imgtool_gloo_communicator.restype = ctypes.c_void_p
_nccl.ncclGetLastError.restype = ctypes.c_char_p
# These are in the order of ncclDataType_t and ncclRedOp_t.
_TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()  # noqa: SIM905
_REDUCTIONS = ("SUM", "PRODUCT", "MAX", "MIN", "AVG")
# These give the same result for flags.
_OF_BITS = {"BAND": "MIN", "BOR": "MAX"}


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"A call of gloo failed: {_nccl.ncclGetLastError().decode()}")


def _refuse(what: str) -> RuntimeError:
    what += ", in a job whose ranks are stood in for"
    native.record("not-simulated", what, "")
    return RuntimeError(f"imgtool does not simulate {what}.")


def _at(tensor: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _count(tensor: Any, parts: int = 1) -> tuple[ctypes.c_size_t, int]:
    """A type that NCCL lacks is passed as bytes."""
    name = str(tensor.dtype).removeprefix("torch.")
    count, kind = (tensor.numel(), name) if name in _TYPES else (tensor.nbytes, "uint8")
    return ctypes.c_size_t(count // parts), _TYPES.index(kind)


class _Calls:
    """Each method takes the arguments of torch's operator by name. All tensors are on the CPU and contiguous."""

    def __init__(self, group: world.Group, rank: int) -> None:
        self._size, self._rank = len(group.ranks), rank
        group.expect_communicator("gloo", group.ranks)
        self._communicator = ctypes.c_void_p(_nccl.imgtool_gloo_communicator(self._size, rank))

    def _call(self, name: str, *arguments: Any) -> None:
        _check(getattr(_nccl, f"nccl{name}")(*arguments, self._communicator, None))

    def _reduction(self, reduce_op: Any, tensor: Any) -> int:
        name = dist.ReduceOp.RedOpType(reduce_op.op()).name
        name = _OF_BITS.get(name, "MAX" if name == "SUM" and tensor.dtype == torch.bool else name)
        if name not in _REDUCTIONS:
            raise _refuse(f"gloo's reduction {name}")
        return _REDUCTIONS.index(name)

    def allreduce(self, tensors: Sequence[Any], reduce_op: Any, **_: Any) -> None:
        for each in tensors:
            self._call("AllReduce", _at(each), _at(each), *_count(each), self._reduction(reduce_op, each))

    def reduce(self, tensors: Sequence[Any], reduce_op: Any, root_rank: int, **_: Any) -> None:
        for each in tensors:
            self._call("Reduce", _at(each), _at(each), *_count(each), self._reduction(reduce_op, each), root_rank)

    def broadcast(self, tensors: Sequence[Any], root_rank: int, **_: Any) -> None:
        for each in tensors:
            self._call("Broadcast", _at(each), _at(each), *_count(each), root_rank)

    def allgather_base(self, output_tensor: Any, input_tensor: Any, **_: Any) -> None:
        self._call("AllGather", _at(input_tensor), _at(output_tensor), *_count(input_tensor))

    def allgather_into_tensor(self, outputs: Sequence[Any], inputs: Sequence[Any], **_: Any) -> None:
        for pair in zip(outputs, inputs, strict=True):
            self.allgather_base(*pair)

    def allgather(self, output_tensors: Sequence[Sequence[Any]], input_tensors: Sequence[Any], **_: Any) -> None:
        for outputs, own in zip(output_tensors, input_tensors, strict=True):
            whole = own.new_empty((self._size, *own.shape))
            self.allgather_base(whole, own)
            for output, part in zip(outputs, whole, strict=True):
                output.copy_(part.view(output.shape))

    def gather(self, output_tensors: Any, input_tensors: Sequence[Any], root_rank: int, **_: Any) -> None:
        own = input_tensors[0]
        whole = own.new_empty((self._size if root_rank == self._rank else 0, *own.shape))
        self._call("Gather", _at(own), _at(whole), *_count(own), root_rank)
        for at, part in enumerate(whole):
            output_tensors[0][at].copy_(part)

    def gather_into_tensor(self, output_tensor: Any, input_tensor: Any, root_rank: int, **_: Any) -> None:
        self._call("Gather", _at(input_tensor), _at(output_tensor), *_count(input_tensor), root_rank)

    def scatter(self, output_tensors: Sequence[Any], input_tensors: Any, root_rank: int, **_: Any) -> None:
        own = output_tensors[0]
        whole = torch.stack(input_tensors[0]) if root_rank == self._rank else own
        self._call("Scatter", _at(whole), _at(own), *_count(own), root_rank)

    def reduce_scatter_base(self, output_tensor: Any, input_tensor: Any, reduce_op: Any, **_: Any) -> None:
        reduction = self._reduction(reduce_op, input_tensor)
        self._call("ReduceScatter", _at(input_tensor), _at(output_tensor), *_count(output_tensor), reduction)

    def reduce_scatter_tensor(self, outputs: Sequence[Any], inputs: Sequence[Any], reduce_op: Any, **_: Any) -> None:
        for pair in zip(outputs, inputs, strict=True):
            self.reduce_scatter_base(pair[0], pair[1], reduce_op)

    def reduce_scatter(self, output_tensors: Sequence[Any], input_tensors: Any, reduce_op: Any, **_: Any) -> None:
        self.reduce_scatter_tensor(output_tensors, list(map(torch.stack, input_tensors)), reduce_op)

    def alltoall_base(self, output: Any, input: Any, output_split_sizes: Any, input_split_sizes: Any, **_: Any) -> None:
        outputs = output.split(output_split_sizes) if output_split_sizes else output.tensor_split(self._size)
        inputs = input.split(input_split_sizes) if input_split_sizes else input.tensor_split(self._size)
        self.alltoall(outputs, inputs)

    def alltoall(self, output_tensors: Sequence[Any], input_tensors: Sequence[Any], **_: Any) -> None:
        _nccl.ncclGroupStart()
        for rank in range(self._size):
            self.send(input_tensors[rank : rank + 1], rank)
            self.recv(output_tensors[rank : rank + 1], rank)
        _check(_nccl.ncclGroupEnd())

    def send(self, tensors: Sequence[Any], dst: int, **_: Any) -> None:
        self._call("Send", _at(tensors[0]), *_count(tensors[0]), dst)

    def recv(self, tensors: Sequence[Any], src: int, **_: Any) -> None:
        self._call("Recv", _at(tensors[0]), *_count(tensors[0]), src)

    def barrier(self, **_: Any) -> None:
        self.allgather_base(torch.empty(self._size, device=contents.CPU), torch.zeros(1, device=contents.CPU))

    monitored_barrier = barrier


_calls_of = functools.cache(_Calls)


def _named(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | kwargs


def in_place_of(function: Any, args: Any, kwargs: dict[str, Any], is_sent: bool) -> Any:
    """Return the function that makes this call of the namespace c10d. It is the operator itself for other backends."""
    named, tensor = _named(function, args, kwargs), next(contents.tensors_in(args), None)
    if "process_group" not in named or tensor is None:
        return function
    group = dist.ProcessGroup.unbox(named["process_group"])
    formed = tensor.device.type in {each.type for each in group._device_types} and group._get_backend(tensor.device)
    name = function._schema.name.partition("::")[2].strip("_").removesuffix("_coalesced")
    own = world.gloo_groups.get(formed) or (name.startswith(("gather", "scatter")) and world.nccl_groups.get(formed))
    if not own:
        return function
    if not hasattr(_Calls, name):
        raise _refuse(f"gloo's {name}")
    # Values on the GPU that are too large to send are made up by the caller.
    call = getattr(_calls_of(own, group.rank()), name) if is_sent else lambda **_: None
    return functools.partial(_run, function, call)


def _run(function: Any, call: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
    copies: list[tuple[Any, Any]] = []

    def on_host(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(on_host, value))
        if not isinstance(value, torch.Tensor):
            return value
        memory = contents.memory_of(value).detach()
        if not memory.is_contiguous():
            copies.append((memory, memory := memory.contiguous()))
        return memory

    call(**{key: on_host(value) for key, value in _named(function, args, kwargs).items()})
    for memory, copy in copies:
        memory.copy_(copy)
    future: Any = torch.futures.Future()
    future.set_result(args[0] if isinstance(args[0], list) else [args[0]])
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    count = len(function._schema.returns)
    return (args[0], work) if count == 2 else work if count else None
