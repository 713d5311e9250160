"""What each storage on the simulated GPU contains, and how far that can be trusted.

Values that were not computed take no memory. Their storage has a tile, a short run of values that repeats through it,
and they are worked out from the tile when something reads them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from .. import graphs, launcher, native

CPU = torch.device("cpu")
# A doubtful value was computed, but a kernel that could not be followed may have overwritten it since.
REAL, DOUBTFUL, INVENTED = range(3)
HAS_STAND_INS = launcher.FOLDER_VARIABLE in os.environ
SMALL = 2**15 if HAS_STAND_INS else 2**20
"""An operation on this many elements is computed, whatever their type. A large job's shards must be over it."""
TILE_LENGTH = 8191
"""It is prime, so that the rows of a matrix differ."""
# These are safe to divide by, and to take the root or the logarithm of, as is their distance from 1.
PLAUSIBLE = (0.25, 0.95)

# The bytes that the large tensors of one type may take together. Bytes and floats are mostly weights.
_ROOM = dict.fromkeys((torch.int64, torch.int32, torch.int16, torch.uint16, torch.uint32, torch.bool), 2**30)
_ROOM[torch.int64] = 2**31
_ROOM_FOR_OTHERS = 2**28
_FLOATS = {
    each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and (each.is_floating_point or each.is_complex)
}
_NO_TENSORS = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout}
_new_zeros: list[Contents] = []


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from tensors_in(each)


def is_plain(kind: Any) -> bool:
    """A subclass that does not dispatch for itself keeps its values where any tensor does."""
    return kind is torch.Tensor or kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def on_device(values: Any) -> list[Any]:
    found = []
    for each in values:
        kind = type(each)
        # Most arguments are numbers, and asking whether one is a tensor is slow.
        if kind in _NO_TENSORS:
            continue
        if kind is torch.Tensor or isinstance(each, torch.Tensor):
            if each.is_cuda and each.layout is torch.strided and not each.is_nested and is_plain(kind):
                found.append(each)
        elif isinstance(each, (list, tuple)):
            found += on_device(each)
    return found


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep the work on values from the program's modes and subclasses, and from the simulator's own mode."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def at_each_replay(work: Callable[[], None]) -> None:
    graphs.record(unobserved()(work))


def is_float(dtype: Any) -> bool:
    return dtype in _FLOATS


def is_whole(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


@functools.cache
def zero(dtype: Any) -> Any:
    return torch.zeros(dtype.itemsize, dtype=torch.uint8, device=CPU).view(dtype)


@functools.cache
def varied(dtype: Any, bounds: tuple[float, float] = PLAUSIBLE) -> Any:
    """Return the tile of made-up values. Integers are zeros, which are safe as indexes and as flags of errors."""
    if not is_float(dtype):
        return zero(dtype)
    values = torch.empty(TILE_LENGTH, dtype=torch.float32, device=CPU)
    values.uniform_(*bounds, generator=torch.Generator().manual_seed(0))
    try:
        return values.to(dtype)
    except RuntimeError:
        # Nothing converts to a packed type.
        return zero(dtype)


class Room:
    """The host memory that the large tensors of one storage take, for as long as it lives."""

    _taken: ClassVar[collections.Counter[Any]] = collections.Counter()

    def __init__(self, dtype: Any) -> None:
        self._dtype, self._size = dtype, 0

    def __del__(self) -> None:
        self._taken[self._dtype] -= self._size

    def take(self, tensor: Any) -> bool:
        more = min(tensor.nbytes, tensor.untyped_storage().nbytes() - self._size)
        if self._taken[self._dtype] + more > _ROOM.get(self._dtype, _ROOM_FOR_OTHERS):
            return False
        self._taken[self._dtype] += more
        self._size += more
        return True


class Contents:
    __slots__ = ("bounds", "dtype", "is_blank", "is_discrete", "is_patched", "launches", "origin", "seed", "tile")

    def __init__(self, dtype: Any, launches: int) -> None:
        self.dtype = dtype
        self.launches = launches
        """How many kernels that could not be followed had been launched when this was last brought up to date."""
        self.origin = REAL
        self.tile: Any = None
        """None if the memory has the values."""
        self.bounds = PLAUSIBLE
        self.seed = 0
        """Where in the tile the storage begins."""
        self.is_patched = False
        """The memory has some of the values, and the tile stands for its zeros."""
        self.is_blank = False
        """It was allocated for a kernel to write."""
        self.is_discrete = False
        """It is made of counts, indexes or masks, whatever its type, and so is worth computing with at any size."""

    def invent(self, seed: int, bounds: tuple[float, float] = PLAUSIBLE) -> None:
        self.origin, self.tile, self.seed = INVENTED, varied(self.dtype, bounds), seed % TILE_LENGTH
        self.bounds, self.is_blank, self.is_discrete = bounds, False, False


def of(tensor: Any) -> Contents:
    storage = tensor.untyped_storage()
    launches = native.unfollowed_launches()
    contents: Contents | None = getattr(storage, "_imgtool_contents", None)
    if contents is None:
        # It was allocated out of the dispatcher's sight, as inductor's buffers are.
        contents = storage._imgtool_contents = Contents(tensor.dtype, 0)
        contents.is_blank = launches > 0 and is_float(tensor.dtype)
    if contents.launches != launches:
        contents.launches = launches
        is_accumulator = contents.tile is zero(contents.dtype) and storage.nbytes() > SMALL * contents.dtype.itemsize
        if contents.is_blank or (is_accumulator and is_float(contents.dtype)):
            # A single number, such as a loss, differs from step to step.
            contents.invent(launches if tensor.numel() == 1 and is_whole(tensor) else storage.nbytes())
        elif contents.origin == REAL:
            contents.origin = DOUBTFUL
    return contents


def seed_of(tensor: Any) -> int:
    """A part of a shared buffer has none, since the other parts change at times that differ between ranks."""
    storage = tensor.untyped_storage()
    contents: Contents | None = getattr(storage, "_imgtool_contents", None)
    return contents.seed if contents and tensor.nbytes == storage.nbytes() else 0


def is_known(tensor: Any) -> bool:
    return hasattr(tensor.untyped_storage(), "_imgtool_contents")


def renew(tensor: Any, origin: int = REAL) -> Contents:
    """Forget what the storage contained. The object stays the same, since a captured graph may share it."""
    return _renew(tensor.untyped_storage(), tensor.dtype, origin)


def _renew(storage: Any, dtype: Any, origin: int) -> Contents:
    contents: Contents | None = getattr(storage, "_imgtool_contents", None)
    if contents is None:
        contents = storage._imgtool_contents = Contents(dtype, native.unfollowed_launches())
    else:
        Contents.__init__(contents, dtype, native.unfollowed_launches())
    contents.origin = origin
    return contents


def clear(tensor: Any, origin: int = REAL) -> Contents:
    """Give the storage's memory back to the host."""
    return _clear(tensor.untyped_storage(), tensor.dtype, origin)


def _clear(storage: Any, dtype: Any, origin: int) -> Contents:
    if size := storage.nbytes():
        native.clear_memory(storage.data_ptr(), size)
    return _renew(storage, dtype, origin)


def allocate(tensor: Any) -> None:
    contents = clear(tensor)
    contents.tile, contents.is_blank, contents.is_discrete = zero(tensor.dtype), True, True


def expect_kernel(tensor: Any) -> None:
    """Zeros that are made just before a kernel are for it to add to. A single one is more often a flag."""
    if is_float(tensor.dtype) and tensor.numel() > 1:
        contents = of(tensor)
        contents.is_blank = True
        _new_zeros.append(contents)


def stop_expecting_kernel() -> None:
    while _new_zeros:
        contents = _new_zeros.pop()
        if contents.launches == native.unfollowed_launches():
            contents.is_blank = False


def overwrite(tensor: Any, seed: int, bounds: tuple[float, float] = PLAUSIBLE) -> None:
    """Make up all of the tensor's values."""
    storage = tensor.untyped_storage()
    if tensor.nbytes == storage.nbytes():
        _clear(storage, tensor.dtype, REAL).invent(seed, bounds)
    else:
        change(tensor, seed)


def change(tensor: Any, seed: int) -> None:
    """Note an update that was not computed. Earlier values are as plausible as any, unless they are zeros."""
    contents = of(tensor)
    if is_float(tensor.dtype) and (tensor.numel() > 1 or contents.is_blank):
        contents.is_patched |= contents.tile is None
        contents.dtype = tensor.dtype
        contents.invent(seed)
    else:
        contents.origin, contents.is_blank, contents.is_discrete = INVENTED, False, False


def note_patch(tensor: Any, origin: int) -> None:
    """Note that values were written to the memory of a part of a storage."""
    contents = of(tensor)
    if contents.tile is zero(contents.dtype):
        contents.tile = None
    contents.is_blank, contents.is_patched = False, contents.tile is not None
    contents.origin = max(contents.origin, origin)
    contents.is_discrete &= not is_float(tensor.dtype)


def memory_of(tensor: Any) -> Any:
    """Return a CPU tensor over the same memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_neg():
        view = view._neg_view()
    return view.conj() if tensor.is_conj() else view


def stand_in(tensor: Any) -> Any:
    """Return a CPU tensor with the same memory and contents, which does not keep the GPU's allocation alive."""
    view = memory_of(tensor)
    view.untyped_storage()._imgtool_contents = of(tensor)
    return view


def is_followed(tensor: Any) -> bool:
    """Say whether this is a tensor of the GPU, or its stand-in."""
    if tensor.layout is not torch.strided:
        return False
    return bool(tensor.is_cuda or is_known(tensor))


def _tile_for(tensor: Any, contents: Contents) -> Any:
    if tensor.dtype == contents.tile.dtype:
        return contents.tile
    if is_float(tensor.dtype) and contents.origin == INVENTED:
        return varied(tensor.dtype)
    if contents.tile is zero(contents.dtype):
        return zero(tensor.dtype)
    return contents.tile.repeat(tensor.element_size()).view(torch.uint8).view(tensor.dtype)


def _repeated(tile: Any, start: int, length: int) -> Any:
    start %= len(tile)
    if start + length > len(tile):
        tile = tile.repeat((start + length) // len(tile) + 1)
    return tile[start : start + length]


def sample(tensor: Any) -> Any:
    """Return a tile that begins as the tensor does, or a plausible one if it has none."""
    contents = of(tensor)
    if tensor.numel() == 1:
        return read(tensor).reshape(1)
    if contents.tile is None:
        return varied(tensor.dtype)
    tile = _tile_for(tensor, contents)
    return tile if len(tile) == 1 else _repeated(tile, contents.seed + tensor.storage_offset(), TILE_LENGTH)


def read(tensor: Any) -> Any:
    """Return the tensor's values on the CPU. They must not be changed."""
    contents = of(tensor)
    if contents.tile is None or not tensor.numel():
        return memory_of(tensor)
    tile, start = _tile_for(tensor, contents), contents.seed + tensor.storage_offset()
    steps = list(zip(tensor.shape, tensor.stride(), strict=True))
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    if span <= max(4 * tensor.numel(), TILE_LENGTH) and (len(tile) > 1 or span <= SMALL):
        values = _repeated(tile, start, span).as_strided(tensor.shape, tensor.stride())
    elif len(tile) == 1:
        values = tile.reshape(()).expand(tensor.shape)
    else:
        index = torch.tensor(start, device=CPU)
        for size, stride in steps:
            index = index[..., None] + torch.arange(size, device=CPU) * stride
        values = tile[index % len(tile)]
    if contents.is_patched:
        memory = memory_of(tensor)
        return torch.where(memory == 0, values, memory)
    return values


def writable(tensor: Any) -> Any:
    """Put the tensor's values in its memory, and return a CPU tensor over that."""
    contents, memory = of(tensor), memory_of(tensor)
    contents.is_blank = False
    if contents.tile is None:
        return memory
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    whole = tensor.as_strided((count,), (1,), 0)
    if contents.tile is zero(contents.dtype):
        contents.tile = None
    elif count <= max(SMALL, tensor.numel()) or (contents.is_discrete and take_room(whole)):
        memory_of(whole).copy_(read(whole))
        contents.tile, contents.is_patched = None, False
    else:
        memory.copy_(read(tensor))
        contents.origin, contents.is_patched = max(contents.origin, DOUBTFUL), True
    return memory


def take_room(tensor: Any) -> bool:
    """Say whether the tensor's values may be kept in the host's memory, and count them if so."""
    if tensor.numel() <= SMALL:
        return True
    storage = tensor.untyped_storage()
    if not hasattr(storage, "_imgtool_room"):
        storage._imgtool_room = Room(tensor.dtype)
    return bool(storage._imgtool_room.take(tensor))


def origin_of(tensors: list[Any]) -> int:
    return max([of(tensor).origin for tensor in tensors if tensor.numel()], default=REAL)


def note_read(tensor: Any) -> None:
    if tensor.numel() and of(tensor).origin != REAL:
        native.note_made_up_read(tensor.dtype != torch.bool and not is_float(tensor.dtype))
