"""Runs a job of many ranks, of which only a few are started. hooks/launcher.py and hooks/world.py do the work."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from imgprobe.gpus import Gpu
from imgprobe.simulation.hardware import MAX_DEVICES

MOST_RANKS = 16_384
MOST_RUNNING = 16
"""native/stand_ins.c has the same limit."""
RANKS_VARIABLE = "IMGTOOL_SIMULATION_RANKS"
_LAUNCHER = Path(__file__).with_name("hooks") / "launcher.py"
# torchrun, accelerate and deepspeed take the number of processes like this.
_PROCESS_COUNT = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]processes|num[-_]gpus)[= ]+(\d+)")


def processes_named(words: Sequence[str]) -> int | None:
    """Return how many processes the command's launcher is told to start."""
    named = _PROCESS_COUNT.search(" ".join(words))
    return min(max(int(named[1]), 1), MAX_DEVICES) if named else None


def gpus_of_a_node(gpu: Gpu, words: Sequence[str], size: int) -> int:
    return min(processes_named(words) or (4 if gpu.names[0] in ("GB200", "GB300") else 8), size)


def command_for(
    words: Sequence[str], size: int, per_node: int, environment: Mapping[str, str], folder: str = ""
) -> list[str]:
    """Raise as starting the command itself would, if it is not there. It runs in `folder`."""
    program = os.path.join(folder, words[0]) if os.sep in words[0] else words[0]
    if not shutil.which(program, path=environment.get("PATH")):
        raise FileNotFoundError(errno.ENOENT, "No such program", words[0])
    return [sys.executable, "-I", "-B", str(_LAUNCHER), str(size), str(per_node), *words]
