"""What the GPU steps share. A kernel can load and still compute wrong values, so each is held against the CPU."""

from __future__ import annotations

import math
from typing import Any

from imgprobe.gpus import Gpu
from imgprobe.harness.steps import StepFailed
from imgprobe.system import devices


def gpu_device(gpu: Gpu, index: int = 0) -> str:
    """torch's name for a visible GPU, once it is certain to be the target."""
    import torch

    torch.cuda.init()
    major, minor = torch.cuda.get_device_capability(index)
    if f"{major}.{minor}" != gpu.arch:
        raise StepFailed(f"torch sees a {major}.{minor} GPU where the driver reported {gpu.arch}")
    torch.cuda.set_device(index)
    return "cuda"


def compare(what: str, actual: Any, expected: Any, tolerance: float) -> float:
    """The largest error, relative to the largest expected value. Raises if that is over the tolerance."""
    if actual.shape != expected.shape:
        raise StepFailed(f"{what} gave the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    if devices.is_simulated():
        # No kernel ran, so there are no values to compare, and the `simulate` probe reports no error.
        return math.nan
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = float((actual - expected).abs().max() / expected.abs().max())
    if not error <= tolerance:  # true of NaN too
        raise StepFailed(f"{what} differs from the reference by {error:.2g}, where {tolerance:g} is allowed")
    return error
