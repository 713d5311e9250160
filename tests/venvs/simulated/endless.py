"""Trains without end. Each step calls two optimizers, and attention is in the dtype that the argument names."""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
model = torch.nn.Linear(64, 64, device="cuda", dtype=getattr(torch, sys.argv[1]))
optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
if "RANK" in os.environ:
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
for step in itertools.count(1):
    query = model(torch.ones(1, 2, 16, 64, device="cuda", dtype=getattr(torch, sys.argv[1])))
    scaled_dot_product_attention(query, query, query).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    print(f"step {step}\n", end="")
