"""Which network NCCL used between nodes, and whether the node has a faster one."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from imgprobe.harness.steps import Outcome

_ADAPTERS = Path("/sys/class/infiniband")


def in_log(log: str) -> str | None:
    """NCCL_DEBUG=INFO names it: IB for InfiniBand and RoCE, Socket for TCP, or a plugin's own name."""
    found = re.search(r"NCCL INFO Using network (\S.*)", log)
    return found[1].strip() if found else None


def active_adapters(folder: Path = _ADAPTERS) -> list[str]:
    states = folder.glob("*/ports/*/state")
    return sorted({state.parents[2].name for state in states if "ACTIVE" in state.read_text()})


def judged(outcome: Outcome, transport: str | None, adapters: list[str]) -> Outcome:
    evidence = {**outcome.evidence, "transport": transport, "rdma_adapters": adapters}
    if transport is None:
        return replace(outcome, message=f"{outcome.message} NCCL did not name its network.", evidence=evidence)
    if transport != "Socket":
        return replace(outcome, message=f"{outcome.message} NCCL used the network {transport}.", evidence=evidence)
    message = f"{outcome.message} NCCL used TCP"
    if not adapters:
        return replace(outcome, message=f"{message}, and no node has an active RDMA adapter.", evidence=evidence)
    remedy = (
        "Check that the image has libibverbs and its providers, that /dev/infiniband is in the container, and that "
        "NCCL_IB_DISABLE and NCCL_NET are not set. Amazon's EFA also needs the aws-ofi-nccl plugin."
    )
    return Outcome(f"{message}, though the RDMA adapter {adapters[0]} is active.", "warn", evidence, remedy)
