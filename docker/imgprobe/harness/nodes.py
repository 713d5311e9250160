"""How the ranks of a Slurm job on several nodes find each other, and share their results."""

from __future__ import annotations

import datetime
import functools
import json
import os
import re
import time
from dataclasses import dataclass
from typing import Any

from imgprobe.errors import MachineLacks

_FIRST_PORT, _PORTS = 20_000, 10_000


@dataclass(frozen=True)
class NodePlace:
    index: int
    count: int
    first_host: str
    port: int

    @classmethod
    def in_this_job(cls, count: int) -> NodePlace:
        try:
            index, hosts = int(os.environ["SLURM_NODEID"]), os.environ["SLURM_STEP_NODELIST"]
            # Another job may share the node, so each has ports of its own.
            own_port = _FIRST_PORT + int(os.environ["SLURM_JOB_ID"]) * 16 % _PORTS
            port = int(os.environ.get("MASTER_PORT") or own_port)
        except (KeyError, ValueError) as error:
            cause = f"Slurm did not say which node this is: {error!r}."
            raise MachineLacks(cause, "Let the SLURM_* environment variables reach the container.") from error
        return cls(index, count, os.environ.get("MASTER_ADDR") or first_host(hosts), port)


def first_host(hosts: str) -> str:
    """Return the first name of a list such as gpu[03-05,09],login. `scontrol` would, but images lack it."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]


@functools.cache
def store(address: str, rank: int, count: int) -> Any:
    """Rank 0 serves it."""
    import torch

    host, _, port = address.rpartition(":")
    # The supervisor keeps the time.
    return torch.distributed.TCPStore(host, int(port), count, rank == 0, datetime.timedelta(days=1))


def gathered(address: str, rank: int, count: int, result: Any) -> list[Any]:
    """Return every rank's result, since a supervisor sees only its own node's processes."""
    shared = store(address, rank, count)
    shared.set(f"result {rank}", json.dumps(result))
    results = [json.loads(shared.get(f"result {other}")) for other in range(count)]
    finished = shared.add("finished", 1)
    while rank == 0 and finished < count:
        time.sleep(0.05)
        finished = shared.add("finished", 0)
    return results
