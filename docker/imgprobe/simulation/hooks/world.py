"""Lets torch.distributed form its groups when only a few of the job's ranks run. native/stand_ins.c does the rest."""

from __future__ import annotations

import atexit
import collections
import contextlib
import ctypes
import functools
import hashlib
import inspect
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import launcher, native

_FOLDER = Path(os.environ[launcher.FOLDER_VARIABLE])
_RANKS = _FOLDER / "ranks"
_SIZE = _RANKS.stat().st_size
_RANK = int(os.environ["RANK"])
_NAMED = [int(each) for each in os.environ.get("IMGTOOL_SIMULATION_RANKS", "").split()]
_UNIQUE_ID = bytes(128)
# torch's watchdog and heartbeat threads poll a group's store for news of other ranks. They outlive the interpreter,
# and a call into a store that is written in Python then crashes the process.
_NO_POLLING = {
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_COORD_CHECK_MILSEC": str(2**31 - 1),
}


@dataclass(frozen=True)
class Group:
    name: str
    """It is the same in each member, and in no other group."""
    ranks: Sequence[int]

    def expect_communicator(self, key: str, members: Sequence[int]) -> None:
        digest = hashlib.sha256(f"{self.name} {key}".encode()).digest()
        lists = [((ctypes.c_int * len(each))(*each), len(each)) for each in (members, self.ranks)]
        native.expect_communicator(ctypes.c_uint64.from_buffer_copy(digest), *lists[0], *lists[1])


class _Forming(threading.local):
    group: Group | None = None


_forming = _Forming()
_formed: collections.Counter[tuple[int, ...]] = collections.Counter()
# C++ does not keep the Python part of these alive.
_id_stores: list[_IdStore] = []
gloo_groups: dict[Any, Group] = {}
nccl_groups: dict[Any, Group] = {}


@functools.cache
def _program() -> int:
    """A script may run several programs in turn, and each rank counts them alike."""
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (_FOLDER / f"program-{_RANK}-{number}").touch(exist_ok=False)
            break
    return number


class _IdStore(dist.Store):  # type: ignore[misc]
    """NCCL passes a communicator's id through its store just before it makes it. A pair's key has both ranks."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def get(self, key: str) -> bytes:
        pair = re.fullmatch(r"(\d+):(\d+)", key) or re.search(r"p2p-(\d+)-(\d+)", key)
        ranks = self._group.ranks
        members = [ranks[each] for each in sorted(set(map(int, pair.groups())))] if pair else ranks
        self._group.expect_communicator(key, members)
        return _UNIQUE_ID

    def set(self, key: str, value: object) -> None:
        self.get(key)

    def clone(self) -> Any:
        """The copy is for NCCL's watchdog, which must not need Python."""
        return dist.HashStore()

    def add(self, key: str, amount: int) -> int:
        return amount

    def check(self, keys: Iterable[str]) -> bool:
        return False

    def wait(self, *_: object) -> None:
        pass


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the real function first."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(real, *args, **kwargs)

    setattr(owner, name, wrapped)


def _join(size: int, rank: int) -> None:
    if (size, rank) != (_SIZE, _RANK):
        what = "a launcher that numbers the ranks itself"
        native.record("not-simulated", what, "")
        raise RuntimeError(
            f"This process was started as rank {_RANK} of {_SIZE}, but {what} made it rank {rank} of {size}. "
            "Give --world-size the command that one rank runs, or a torchrun line."
        )
    native.stand_in(bytes(_RANKS))
    native.record("joined", "")
    with _RANKS.open("r+b", 0) as file:
        for each in _NAMED:
            if os.pread(file.fileno(), 1, each)[0] == launcher.ABSENT:
                os.pwrite(file.fileno(), bytes([launcher.NAMED]), each)


def _form_group(real: Any, size: int, rank: int, ranks: Sequence[int], backend: str, *args: Any, **kwargs: Any) -> Any:
    if not ranks and backend != "fake":
        _join(size, rank)
    members = tuple(ranks or range(size))
    _formed[members] += 1
    _forming.group = Group(f"{_FOLDER} {_program()} {hash(members)} {_formed[members]}", members)
    try:
        group, store = real(size, rank, ranks, backend, *args, **kwargs)
    finally:
        _forming.group = None
    if isinstance(group, dist.ProcessGroup) and group.size() != size:
        # A group asks its default backend for its rank and size, and gloo's would answer for a single rank.
        fake, kind = torch._C._distributed_c10d.FakeProcessGroup, dist.ProcessGroup.BackendType.CUSTOM
        group._register_backend(torch.device("meta"), kind, getattr(fake, "_create_internal", fake)(rank, size))
        group._set_default_backend(kind)
    return group, store


def _make_nccl(real: Any, backend: Any, store: Any, *args: Any, **kwargs: Any) -> None:
    if not _forming.group:
        real(backend, store, *args, **kwargs)
        return
    _id_stores.append(_IdStore(_forming.group))
    os.environ.update(_NO_POLLING)
    # At the level DETAIL, the watchdog would also log each collective to the store.
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.OFF)
    try:
        real(backend, _id_stores[-1], *args, **kwargs)
    finally:
        dist.set_debug_level(level)
    nccl_groups[backend] = _forming.group


def _make_gloo(real: Any, backend: Any, *args: Any, **kwargs: Any) -> None:
    """The real one is made for a single rank, and is never called. gloo.py answers in its place."""
    if not _forming.group:
        real(backend, *args, **kwargs)
        return
    real(backend, dist.HashStore(), 0, 1)
    gloo_groups[backend] = _forming.group


def _split_group(
    parent_pg: Any = None,
    split_ranks: Sequence[Sequence[int]] = (),
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """NCCL's own split asks every rank which part it joins."""
    parent = parent_pg or dist.group.WORLD
    members = dist.get_process_group_ranks(parent)
    for part in split_ranks:
        if parent.rank() in part:
            order = {"sort_ranks": False} if "sort_ranks" in inspect.signature(dist.new_group).parameters else {}
            ranks, backend = [members[each] for each in part], backend or c10d._world.pg_map[parent][0]
            return dist.new_group(ranks, timeout, backend, pg_options, True, group_desc, **order)
    return dist.GroupMember.NON_GROUP_MEMBER


def _wait_for_work(real: Any, *args: Any, **kwargs: Any) -> Any:
    native.settle_sends()
    return real(*args, **kwargs)


def _make_tcp_store(real: Any, store: Any, *args: Any, **kwargs: Any) -> None:
    named = dict(zip(("host_name", "port", "world_size", "is_master", "timeout"), args, strict=False)) | kwargs
    real(store, **named | {"wait_for_workers": False})


_stores = itertools.count()
_own_keys: dict[str, Any] = {}


def _open_shared_store(*_: object, **__: object) -> Any:
    """A file outlives rank 0, which may end before a late rank has begun."""
    return dist.FileStore(str(_FOLDER / f"store-{_program()}-{next(_stores)}"), -1)


def _set_key(real: Any, store: Any, key: str, value: Any) -> None:
    _own_keys[key] = value
    real(store, key, value)


def _read_keys(real: Any, store: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """An absent rank has set each key that this one has set with its number in it."""
    reasons = _RANKS.read_bytes()
    for key in [keys] if isinstance(keys, str) else keys:
        for number in re.finditer(r"\d+", key):
            own = f"{key[: number.start()]}{_RANK}{key[number.end() :]}"
            if own in _own_keys and int(number[0]) < _SIZE and reasons[int(number[0])] == launcher.ABSENT:
                store.compare_set(key, "", _own_keys[own])
    return real(store, keys, *args, **kwargs)


def _add_to_key(real: Any, store: Any, key: str, amount: int) -> Any:
    """Adding one is how a rank arrives at a barrier, and rank 0 arrives for all."""
    return real(store, key, amount if amount != 1 else 0 if _RANK else _SIZE)


def install() -> None:
    _wrap(c10d, "_new_process_group_helper", _form_group)
    _wrap(dist.ProcessGroupGloo, "__init__", _make_gloo)
    for name in vars(c10d).keys() & {"ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"}:
        _wrap(getattr(c10d, name), "__init__", _make_nccl)
    _wrap(dist.Work, "wait", _wait_for_work)
    atexit.register(native.settle_sends)
    c10d._get_split_source = c10d._store_based_barrier = lambda *args, **kwargs: None
    for module in (dist, c10d, dist.device_mesh):
        module.split_group = _split_group
    sys.modules["torch.distributed.rendezvous"]._create_c10d_store = _open_shared_store  # type: ignore[attr-defined]
    _wrap(dist.TCPStore, "__init__", _make_tcp_store)
    for kind in (dist.TCPStore, dist.FileStore, dist.PrefixStore):
        _wrap(kind, "set", _set_key)
        _wrap(kind, "add", _add_to_key)
        for name in ("get", "multi_get", "wait", "check"):
            _wrap(kind, name, _read_keys)
