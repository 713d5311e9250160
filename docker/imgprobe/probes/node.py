"""Each GPU computes, and together they sum correctly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from imgprobe.gpus import Gpu
from imgprobe.harness import ranks
from imgprobe.harness.rank import RankContext
from imgprobe.harness.steps import Context, Outcome, Step, StepFailed
from imgprobe.probes.common import comparison, process_group

_ROUNDS = 5
# Enough on GPUs for the links to be the limit, and not the latency.
_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 20}


def touch_steps(context: Context) -> Iterator[Step]:
    (gpu,) = context.gpus
    remedy = "If the other GPUs passed, suspect this one: look for Xid errors in `dmesg`, and at `nvidia-smi -q`."
    for index, selector in enumerate(context.options["selectors"]):
        doing, subject = f"Computing on GPU {selector}", f"GPU {selector} in {context.venv.root}"
        yield Step("node.compute", gpu, "ran", doing, remedy, partial(_touch, gpu, index), subject=subject)


def _touch(gpu: Gpu, index: int) -> Outcome:
    return multiply(comparison.gpu_device(gpu, index))


def multiply(device: str) -> Outcome:
    import torch

    torch.manual_seed(0)
    a, b = torch.randn(2, 512, 512).bfloat16()
    error = comparison.compare("a BF16 matmul", a.to(device) @ b.to(device), a.double() @ b.double(), 1e-2)
    return Outcome("A BF16 matmul matches the CPU's.", evidence={"error": error})


def group_steps(context: Context) -> Iterator[Step]:
    gpu = context.gpus[0] if context.gpus else None
    count = context.options["ranks"]
    among = f"{count} GPUs with NCCL" if gpu else f"{count} CPU ranks with gloo"

    def run() -> Outcome:
        found = ranks.launch(context, f"{__name__}:all_reduce", gpu and gpu.arch, count, {"NCCL_DEBUG": "INFO"})
        size, seconds = found[0]["bytes"], max(each["seconds"] for each in found)
        # nccl-tests' bus bandwidth, which can be held against a link's rating whatever the number of ranks.
        bandwidth = round(size / seconds * 2 * (count - 1) / count / 1e9, 3)
        message = f"An all-reduce of {size >> 20} MiB among {among} is exact, at {bandwidth:g} GB/s of bus bandwidth."
        return Outcome(message, evidence={"ranks": count, "bytes": size, "bus_gb_per_second": bandwidth})

    remedy = "The log has each rank's output. On GPUs, check `nvidia-smi topo -m`, the fabric manager and /dev/shm."
    yield Step("node.all-reduce", gpu, "ran", f"Summing among {among}", remedy, run)


def all_reduce(place: RankContext, arch: str | None) -> dict[str, Any]:
    device = process_group.join(place, arch)
    import torch

    # Small whole numbers, so that the sum is exact in any order. They differ by place, by rank and by round.
    pattern = (torch.arange(_ELEMENTS[device], device=device) % 251 + 1).float()
    times = []
    for turn in range(_ROUNDS):
        values = pattern * (place.rank + 1) + turn
        place.mark(f"waiting for all-reduce {turn + 1}")
        torch.distributed.all_reduce(torch.zeros(1, device=device))
        process_group.wait_for(device)
        place.mark(f"in all-reduce {turn + 1}")
        began = time.perf_counter()
        torch.distributed.all_reduce(values)
        process_group.wait_for(device)
        times.append(time.perf_counter() - began)
        if wrong := int((values != pattern * sum(range(place.count + 1)) + turn * place.count).sum()):
            raise StepFailed(f"{wrong} of {values.numel()} sums are wrong")
    torch.distributed.destroy_process_group()
    return {"bytes": pattern.numel() * pattern.element_size(), "seconds": statistics.median(times)}
