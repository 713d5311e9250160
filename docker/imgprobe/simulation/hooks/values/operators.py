"""Sorts torch's operators by what their values need."""

from __future__ import annotations

import functools
import re
import zlib
from dataclasses import dataclass
from typing import Any

import torch

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_WITHOUT_VALUES = {
    *("set_", "resize_", "resize_as_", "record_stream", "is_pinned", "_unsafe_view", "is_set_to", "is_same_size"),
    *("unsafe_split", "unsafe_split_with_sizes", "wait_tensor", "_assert_async", "_assert_tensor_metadata"),
}
NEW_ZEROS = {"zeros", "zeros_like", "new_zeros"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
COPIES = {"_to_copy", "clone", "copy_"}
_IGNORES_FIRST = (
    r"(copy|fill|zero|normal|uniform|random|exponential|bernoulli|_foreach_zero|_foreach_copy)_"
    r"|(zeros|ones|full|rand|randn|randint)_like|new_(zeros|ones|full)"
)
# These need cuSOLVER or cuFFT, or read a status that cuBLAS writes.
_HOST_ONLY = r"_?linalg_(?!vector_norm|cross|powsum)\w+|_fft_\w+|_?cholesky\w*|geqrf|ormqr|triangular_solve|lu_unpack"
_PRODUCTS = r"(\w*_|add|b|addb|badd)?m[mv]_?(_v2)?|linear|matmul|einsum|\w*conv(olution|\dd)\w*|\w*attention\w*"
# Taking these apart could change how much memory they allocate.
_KEPT_WHOLE = r"linear|matmul|einsum|conv\w+|\w*attention|(layer|group|batch|rms)_norm"


@dataclass(frozen=True)
class Operator:
    name: str
    namespace: str
    seed: int
    has_values: bool
    is_view: bool
    returns_new: bool
    allocates: bool
    is_composite: bool
    """It is made of other operators. torch takes it apart before a mode sees it, except in inference mode."""
    needs_values: bool
    """Its CUDA path reads a count or an answer from a kernel."""
    is_host_only: bool
    is_product: bool
    is_pointwise: bool
    is_random: bool
    ignores_first: bool
    """The values of its first argument do not matter."""
    written: tuple[tuple[int, str], ...]
    """The positions and names of the arguments that it changes."""
    outs: frozenset[str]
    """The names of those that only receive a result."""


@functools.cache
def describe(function: Any) -> Operator:
    namespace, _, name = function._schema.name.partition("::")
    arguments, tags = function._schema.arguments, function.tags
    written = [(at, each) for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in name and "backward" not in name and not written:
        # These update their statistics, though their schemas do not say so.
        written = [(at, each) for at, each in enumerate(arguments) if each.name.startswith("running_")]
    keys = torch._C.DispatchKey
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
    is_composite = (
        namespace == "aten"
        and torch._C._dispatch_has_kernel(function.name())
        and has_kernel(keys.CompositeImplicitAutograd)
        and not any(map(has_kernel, (keys.CUDA, keys.CompositeExplicitAutograd)))
    )
    has_dynamic_shape = torch.Tag.dynamic_output_shape in tags and name not in INDEXING
    return Operator(
        name,
        namespace,
        seed=zlib.crc32(name.encode()),
        has_values=not (function.is_view or torch.Tag.inplace_view in tags or name in _WITHOUT_VALUES),
        is_view=function.is_view and name != "lift_fresh",
        returns_new=any(not each.alias_info for each in function._schema.returns),
        allocates=name in _ALLOCATIONS,
        is_composite=is_composite and not re.fullmatch(_KEPT_WHOLE, name),
        needs_values=has_dynamic_shape or name in ("equal", "allclose"),
        is_host_only=bool(re.fullmatch(_HOST_ONLY, name)),
        is_product=bool(re.fullmatch(_PRODUCTS, name)),
        is_pointwise=torch.Tag.pointwise in tags or name in COPIES,
        is_random=torch.Tag.nondeterministic_seeded in tags,
        ignores_first=bool(re.fullmatch(_IGNORES_FIRST, name)),
        written=tuple((at, each.name) for at, each in written),
        outs=frozenset(each.name for _, each in written if each.kwarg_only),
    )


@dataclass(slots=True)
class Call:
    """An operation whose CUDA path has been taken. Its lists have the tensors that are on the GPU."""

    function: Any
    operator: Operator
    args: Any
    kwargs: dict[str, Any]
    result: Any
    device: Any
    sources: list[Any]
    """The values of these decide the result."""
    updated: list[Any]
    """These are changed in place."""
    replaced: list[Any]
    """These are new, or none of their earlier values is left."""

    @property
    def outputs(self) -> list[Any]:
        return self.updated + self.replaced

    def argument(self, name: str) -> Any:
        """Return None if the operator has no such argument."""
        for at, each in enumerate(self.function._schema.arguments):
            if each.name == name:
                return self.args[at] if at < len(self.args) else self.kwargs.get(name, each.default_value)
        return None
