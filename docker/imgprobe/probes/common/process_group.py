"""A rank's way into its process group: NCCL on GPUs, and gloo on the CPU."""

from __future__ import annotations

import datetime
import os

from imgprobe.gpus import BY_ARCH
from imgprobe.harness import nodes
from imgprobe.harness.rank import RankContext
from imgprobe.probes.common import comparison


def join(place: RankContext, arch: str | None) -> str:
    """torch's name for this rank's device."""
    if not place.address:
        # Every rank is on this node, in a container that may have no interface but loopback.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    import torch

    torch.set_num_threads(1)
    device = comparison.gpu_device(BY_ARCH[arch], place.rank - place.first_on_node) if arch else "cpu"
    place.mark("joining the other ranks")
    if place.address:
        store = torch.distributed.PrefixStore("group", nodes.store(place.address, place.rank, place.count))
    else:
        store = torch.distributed.FileStore(os.path.join(place.shared, "store"), place.count)
    torch.distributed.init_process_group(
        "nccl" if arch else "gloo",
        store=store,
        rank=place.rank,
        world_size=place.count,
        # The supervisor keeps the time. torch's own limit would blame a rank that was only waiting.
        timeout=datetime.timedelta(days=1),
    )
    return device


def wait_for(device: str) -> None:
    import torch

    if device != "cpu":
        torch.cuda.synchronize()
