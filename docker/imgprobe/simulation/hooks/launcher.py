"""Takes torchrun's place in a job whose ranks are stood in for. It starts rank 0, and each rank that another asks for.

usage: python launcher.py WORLD_SIZE RANKS_OF_A_NODE COMMAND...
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

FOLDER_VARIABLE = "IMGTOOL_SIMULATION_LAUNCH"
# The file `ranks` has one of these for each rank. native/stand_ins.c writes the last two.
ABSENT, FIRST, NAMED = range(3)
_REASONS = ("", "first", "named", "pipeline", "broadcast")
# torch.compile's workers take half a gigabyte for each rank, and later ranks find most kernels in rank 0's cache.
_FOR_LATER_RANKS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def _record(kind: str, *fields: object) -> None:
    """This may run in a Python that has no ctypes."""
    with Path(os.environ["IMGTOOL_SIMULATION"], "events").open("a") as log:
        log.write("\t".join(map(str, (os.getpid(), -1, kind, *fields))) + "\n")


def _free_port() -> int:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return int(unused.getsockname()[1])


def _variables(rank: int, size: int, per_node: int) -> dict[str, str]:
    """These are the ones that torchrun sets. NCCL_HOSTID tells the machines apart."""
    node, local = divmod(rank, per_node)
    numbers = {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size, "LOCAL_RANK": local}
    numbers |= {"LOCAL_WORLD_SIZE": per_node, "GROUP_RANK": node, "GROUP_WORLD_SIZE": -(-size // per_node)}
    numbers |= {"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0, "NCCL_HOSTID": node}
    return {"TORCHELASTIC_RUN_ID": "none", **{name: str(number) for name, number in numbers.items()}}


def launch(command: Sequence[str], size: int, per_node: int) -> int:
    """Return the status of the first rank that fails, as a shell gives it."""
    folder = tempfile.mkdtemp(prefix="launch-", dir=os.environ["IMGTOOL_SIMULATION"])
    wanted = Path(folder, "ranks")
    wanted.write_bytes(bytes([FIRST]) + bytes(size - 1))
    shared = {"OMP_NUM_THREADS": "1", **os.environ, FOLDER_VARIABLE: folder}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    started: dict[int, subprocess.Popen[bytes]] = {}

    def pass_on(number: int, _: object) -> None:
        for process in started.values():
            process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, pass_on)
    _record("world", size)
    try:
        while True:
            # A rank may ask for another as it ends, so this is read first.
            statuses = [process.poll() for process in started.values()]
            if failed := next(filter(None, statuses), 0):
                return failed if failed > 0 else 128 - failed
            due = [(rank, why) for rank, why in enumerate(wanted.read_bytes()) if why and rank not in started]
            if not due and None not in statuses:
                return 0
            for rank, why in due:
                _record("rank", rank, _REASONS[why])
                words = [word.replace("${local_rank}", str(rank % per_node)) for word in command]
                environment = (_FOR_LATER_RANKS if rank else {}) | shared | _variables(rank, size, per_node)
                started[rank] = subprocess.Popen(words, env=environment)
            time.sleep(0.05)
    finally:
        for process in started.values():
            process.kill()


def replace_agent(api: ModuleType) -> None:
    """torchrun and `accelerate launch` both end in this function, wherever in the command they are."""
    if FOLDER_VARIABLE not in os.environ:
        return
    size = Path(os.environ[FOLDER_VARIABLE], "ranks").stat().st_size
    real: Any = api.launch_agent

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], **options: Any) -> Any:
        if not isinstance(entrypoint, str):
            return real(config, entrypoint, args, **options)
        if status := launch([entrypoint, *map(str, args)], size, min(config.nproc_per_node, size)):
            raise SystemExit(status)
        return {}

    api.launch_agent = launch_agent  # type: ignore[attr-defined]


if __name__ == "__main__":
    sys.exit(launch(sys.argv[3:], int(sys.argv[1]), int(sys.argv[2])))
