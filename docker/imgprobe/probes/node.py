"""Each GPU computes, and together they sum correctly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from imgprobe.gpus import Gpu
from imgprobe.harness import ranks
from imgprobe.harness.rank import RankContext
from imgprobe.harness.steps import Context, Outcome, Step, StepFailed
from imgprobe.probes.common import comparison, process_group, transport

_ROUNDS = 5
# A cluster's own settings could leave out the line that names the network.
_NCCL_LOG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,NET"}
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
    here, node = context.options["ranks"], ranks.node_of(context)
    count = here * node.count if node else here
    among = f"{count} GPUs with NCCL" if gpu else f"{count} CPU ranks with gloo"
    if node:
        among += f", on {node.count} nodes"

    def run() -> Outcome:
        found = ranks.launch(context, f"{__name__}:all_reduce", gpu and gpu.arch, here, _NCCL_LOG)
        size, seconds = found[0]["bytes"], max(each["seconds"] for each in found)
        # nccl-tests' bus bandwidth, which can be held against a link's rating whatever the number of ranks.
        bandwidth = round(size / seconds * 2 * (count - 1) / count / 1e9, 3)
        message = f"An all-reduce of {size >> 20} MiB among {among} is exact, at {bandwidth:g} GB/s of bus bandwidth."
        evidence = {"ranks": count, "nodes": node.count if node else 1, "bytes": size, "bus_gb_per_second": bandwidth}
        if not (node and gpu):
            return Outcome(message, evidence=evidence)
        adapters = sorted({name for each in found for name in each["adapters"]})
        return transport.judged(Outcome(message, evidence=evidence), found[0]["transport"], adapters)

    remedy = "The log has each rank's output. On GPUs, check `nvidia-smi topo -m`, the fabric manager and /dev/shm."
    if node:
        remedy = (
            f"The logs have each rank's output. Check that every node reaches {node.first_host} on port {node.port}, "
            "or set MASTER_ADDR. NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose the network interface."
        )
    yield Step("node.all-reduce", gpu, "ran", f"Summing among {among}", remedy, run, subject=ranks.subject_of(context))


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
    return {
        "bytes": pattern.numel() * pattern.element_size(),
        "seconds": statistics.median(times),
        "transport": transport.in_log(Path(place.folder, "log").read_text(errors="replace")),
        "adapters": transport.active_adapters() if place.address else [],
    }
