"""What a rank of a large job does. It knows nothing of the simulator. The argument names the part to run."""

import ctypes
import os
import resource
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()


def own_group(parts):
    groups = [dist.new_group(list(part)) for part in parts]
    return next(group for group, part in zip(groups, parts, strict=True) if rank in part)


def collectives():
    for place in (device, "cpu"):
        count = torch.ones(2, dtype=torch.int64, device=place)
        dist.all_reduce(count)
        assert count.tolist() == [size, size], count
        dist.all_reduce(count, dist.ReduceOp.MIN, async_op=True).wait()
        share = torch.empty(1, device=place)
        dist.reduce_scatter_tensor(share, torch.full((size,), 2.0, device=place))
        assert (count.tolist(), share.item()) == ([size, size], 2 * size)
        tokens = torch.empty(3 * size, dtype=torch.int64, device=place)
        dist.all_to_all_single(tokens, torch.full_like(tokens, 7), [3] * size, [3] * size)
        assert tokens.tolist() == [7] * 3 * size
    for backend in ("gloo", "nccl"):
        group, shapes, plans, own = dist.new_group(backend=backend), [None] * size, [None] * size, [None]
        dist.all_gather_object(shapes, {"layers": 80}, group)
        dist.gather_object("plan", plans, 0, group)
        dist.scatter_object_list(own, list(range(size)), 0, group)
        assert (shapes, plans, own) == ([{"layers": 80}] * size, ["plan"] * size, [0])
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    total = _functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
    assert total.item() == size

    count, counts = (torch.zeros(length, dtype=torch.int64, device=device) for length in (1, size))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_gather_into_tensor(counts, count + 1)
    count.fill_(4)
    graph.replay()
    assert counts.tolist() == [5] * size

    ring = own_group([range(start, start + 4) for start in range(0, size, 4)])
    keys, earlier = torch.arange(4, device=device), torch.empty(4, dtype=torch.int64, device=device)
    for _ in range(3):
        for work in [dist.isend(keys, rank + 1, ring), dist.irecv(earlier, rank + 3, ring)]:
            work.wait()
        assert earlier.tolist() == [0, 1, 2, 3]

    store = dist.distributed_c10d._get_default_store()
    store.set(f"address/{rank}", "here")
    assert store.get(f"address/{size - 1}") == b"here"
    assert store.add("arrived", 1) == size


def pipeline():
    """The last stage decides how many steps there are, and each stage's first rank tells the others."""
    stages = own_group([range(start, size, size // 2) for start in range(size // 2)])
    pair = own_group([range(start, start + 2) for start in range(0, size, 2)])
    is_first, other = rank < size // 2, (rank + size // 2) % size
    steps = torch.tensor(0 if is_first or rank % 2 else 2, device=device)
    dist.broadcast(steps, max(rank, other), stages)
    dist.broadcast(steps, rank - rank % 2, pair)
    layer = nn.Linear(4096, 4096 if is_first else 65536, device=device)
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(steps.item()):
        hidden = torch.ones(512, 4096, device=device, requires_grad=True)
        if is_first:
            dist.send(output := layer(hidden), other, stages)
            dist.recv(gradient := torch.empty_like(output), other, stages)
            output.backward(gradient)
        else:
            dist.recv(hidden.detach(), other, stages)
            layer(hidden).sum().backward()
            dist.send(hidden.grad, other, stages)
        optimizer.step()
        os.write(1, f"rank {rank} stepped\n".encode())


def unanswered():
    """Rank 0 hears nothing back, and the fault is in the rank that it sends to."""
    if rank == 0:
        dist.send(torch.ones(8, device=device), 5)
    elif rank == 5:
        import a_module_of_the_last_stage  # noqa: F401


def slow_exit():
    """The process outlives its interpreter by two seconds, as on a busy machine, with NCCL's threads still running."""
    dist.all_reduce(torch.ones(1, device=device))
    library = ctypes.CDLL(None)
    library.__cxa_atexit(library.sleep, ctypes.c_void_p(2), None)


def sharded():
    """Each shard is small enough to compute with, and together they are 4 GiB."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(16384, 16384, bias=False) for _ in range(64)))
    mesh = dist.init_device_mesh("cuda", (size // 256, 256), mesh_dim_names=("copies", "shards"))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    for layer in model:
        layer.reset_parameters()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, 16384, device=device)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, "whole.pt")
    dcp.save({"model": model.state_dict()}, checkpoint_id="parts")
    dcp.load({"model": model.state_dict()}, checkpoint_id="parts")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 400 * 1024
    written = Path("whole.pt").stat()
    assert written.st_size > 700e6 > 50e6 > written.st_blocks * 512, written
    assert torch.load("whole.pt", mmap=True, map_location="cpu", weights_only=False).keys() == state.keys()


globals()[sys.argv[1]]()
