"""Profiles two windows of steps, as torchtitan and Megatron do."""

import sys

import torch
from torch.profiler import ProfilerActivity, profile, schedule

with profile(
    activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA],
    schedule=schedule(wait=0, warmup=1, active=1, repeat=2),
    on_trace_ready=lambda done: done.export_chrome_trace(f"{sys.argv[1]}/{done.step_num}.json"),
    record_shapes=True,
) as profiler:
    for _ in range(4):
        torch.ones(8, device="cuda").sum()
        profiler.step()
