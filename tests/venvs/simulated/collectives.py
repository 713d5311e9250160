"""Under torchrun, asserts the values that collectives, DDP and FSDP give."""

import os

import torch
import torch.distributed as dist
from cases import assert_plausible, randn, reads_of_made_up_values
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()

for dtype in (torch.int64, torch.float32, torch.bfloat16, torch.float16):
    total = torch.full((3,), rank + 1, dtype=dtype, device=device)
    dist.all_reduce(total)
    assert total.tolist() == [size * (size + 1) // 2] * 3, total
names = [None] * size
dist.all_gather_object(names, f"rank {rank}")
assert names == [f"rank {other}" for other in range(size)], names
own = torch.zeros(1, device=device)
dist.reduce_scatter_tensor(own, torch.arange(size, device=device) + float(rank), dist.ReduceOp.AVG)
assert own.item() == rank + (size - 1) / 2, own

# Expert parallelism sends a different number of tokens to each rank.
sent = torch.full((size * (size + 1) // 2,), float(rank), device=device)
received = torch.empty(size * (rank + 1), device=device)
dist.all_to_all_single(received, sent, [rank + 1] * size, list(range(1, size + 1)))
assert received.tolist() == [other for other in range(size) for _ in range(rank + 1)], received
ring = [dist.P2POp(dist.irecv, own, (rank - 1) % size), dist.P2POp(dist.isend, sent[:1], (rank + 1) % size)]
for work in dist.batch_isend_irecv(ring):
    work.wait()
assert own.item() == (rank - 1) % size, own

# Each replay of a graph exchanges that moment's values, between the operations that come before and after.
count, counts = torch.zeros(1, dtype=torch.int64, device=device), torch.zeros(size, dtype=torch.int64, device=device)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    dist.all_gather_into_tensor(counts, count + rank)
    dist.all_reduce(doubled := counts * 2)
for start in (3, 10):
    count.fill_(start)
    graph.replay()
    assert doubled.tolist() == [2 * size * (start + other) for other in range(size)], doubled
del graph

groups = [dist.new_group(list(range(parity, size, 2))) for parity in (0, 1)]
own.fill_(rank)
dist.all_reduce(own, group=groups[rank % 2])
assert own.item() == sum(range(rank % 2, size, 2)), own

for wrap in (torch.nn.parallel.DistributedDataParallel, FullyShardedDataParallel, fully_shard):
    layer = torch.nn.Linear(4, 2, bias=False, device=device)
    torch.nn.init.zeros_(layer.weight)
    model = wrap(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model(torch.full((1, 4), float(rank), device=device)).sum().backward()
    optimizer.step()
    result = model(torch.ones(1, 4, device=device))
    assert result.tolist() == [[-2 * (size - 1)] * 2], (wrap, result)

tokens = torch.arange(3_000_000, device=device) * (rank == 0)
dist.broadcast(tokens, 0)
assert tokens[-1].item() == 2_999_999
with reads_of_made_up_values() as reads:
    # Only the first rank's value is made up, and all that hear of it must know.
    loss = randn(2**24).norm() if rank == 0 else torch.ones((), device=device)
    dist.broadcast(own.copy_(loss), size - 1)
    assert (own.item(), reads) == (1, [])
    dist.all_reduce(loss)
    assert loss.item() > size - 1
    assert reads
gathered = torch.empty(size * 2**21, device=device)
dist.all_gather_into_tensor(gathered, randn(2**21))
assert_plausible(gathered)
dist.barrier()
dist.destroy_process_group()
