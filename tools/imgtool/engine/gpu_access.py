"""Which of this machine's GPUs a container should get."""

import itertools
import os
import re

_GPU_ID = re.compile(r"\d+|(GPU|MIG)-\S+")


def machine_has_driver() -> bool:
    """WSL has the second device."""
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")


def visible() -> list[str] | None:
    """Return the GPUs that CUDA_VISIBLE_DEVICES lists, or None if it is not set."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    # As in CUDA, the list ends at the first entry that names no GPU, such as -1.
    return list(itertools.takewhile(_GPU_ID.fullmatch, map(str.strip, listed.split(","))))
