"""Launches a Triton matmul with as many pipeline stages as the argument says. Each takes 64 KB of shared memory."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, depth, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(depth):
        total += tl.dot(tl.load(a + step * BLOCK * BLOCK + tile), tl.load(b + step * BLOCK * BLOCK + tile))
    tl.store(c + tile, total)


a = torch.ones(8, 128, 128, device="cuda", dtype=torch.float16)
c = torch.empty(128, 128, device="cuda")
matmul[(1,)](a, a, c, 8, BLOCK=128, num_stages=int(sys.argv[1]))
