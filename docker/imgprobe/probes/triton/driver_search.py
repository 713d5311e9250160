"""Triton finds the NVIDIA driver. It searches fewer folders than the loader does, so torch may work where it fails."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgprobe.gpus import Gpu
from imgprobe.harness.steps import Outcome, Step, Unsupported


def steps(gpus: Sequence[Gpu]) -> Iterator[Step]:
    """There is nothing to check on a machine with no driver."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    remedy = "Set TRITON_LIBCUDA_PATH to the folder that has libcuda.so.1."
    for gpu in gpus:
        yield Step("triton.driver", gpu, "read", "Asking Triton where the driver is", remedy, _search)


def _search() -> Outcome:
    driver = importlib.import_module("triton.backends.nvidia.driver")
    if not hasattr(driver, "libcuda_dirs"):
        raise Unsupported("this Triton has no libcuda_dirs() to ask.")
    try:
        folders = driver.libcuda_dirs()
    except (AssertionError, OSError, subprocess.CalledProcessError):
        loaded = re.findall(r" (/.*/libcuda\.so[.0-9]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        folder = os.path.dirname(loaded[0]) if loaded else "FOLDER"
        message = (
            f"libcuda.so.1 loads from {folder}, but Triton looks only in `/sbin/ldconfig -p` and LD_LIBRARY_PATH and "
            "does not find it. Every Triton kernel, and torch.compile, will fail with `libcuda.so cannot found`."
        )
        remedy = f"Set TRITON_LIBCUDA_PATH={shlex.quote(folder)}, or run ldconfig as root once the driver is mounted."
        return Outcome(message, "fail", {"folder": folder}, remedy)
    return Outcome(f"Triton looks for the driver in {', '.join(folders)}.", evidence={"folders": folders})
