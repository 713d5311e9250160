"""A small GPT pretrains with Megatron-Core, and its loss falls."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from imgprobe.gpus import Gpu
from imgprobe.probes import reference
from imgprobe.steps import GPU_REMEDY, Context, Outcome, Step

# Batches differ, so a model that learns nothing still wanders by a few percent. A healthy run falls by a third.
_LEAST_FALL = 0.1
_WINDOW = 3


def steps(context: Context) -> Iterator[Step]:
    remedy = (
        "Check the `imports` findings, and that Megatron-Core's dataset helper is built, as it is in the wheel. "
        "The CPU run is known to work with Megatron-Core 0.21; with another release, verify on a GPU."
    )
    yield Step("megatron.train", None, "ran-on-cpu", "Training on the CPU", remedy, partial(_on_cpu, context))


def gpu_steps(context: Context) -> Iterator[Step]:
    (gpu,) = context.gpus
    run = partial(_on_gpu, context, gpu)
    yield Step("megatron.train", gpu, "ran-on-gpu", f"Training on {gpu.sm}", GPU_REMEDY, run)


def _on_cpu(context: Context) -> Outcome:
    # TE's layers need a GPU. This makes importing it an ImportError, on which Megatron falls back to its own.
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    # Nothing is gained by compiling fused functions for a CPU, and it takes longer than the training.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from imgprobe.probes import cpu_shims, megatron_loop

    cpu_shims.for_megatron()
    return judge(megatron_loop.train("cpu", False, context.scratch), "on the CPU with Megatron's own layers")


def _on_gpu(context: Context, gpu: Gpu) -> Outcome:
    device = reference.gpu_device(gpu)
    from imgprobe.probes import megatron_loop

    te = context.venv.has("transformer_engine")
    layers = "TE's layers" if te else "Megatron's own layers, since TE is not installed"
    return judge(megatron_loop.train(device, te, context.scratch), f"on {gpu.sm} with {layers}")


def judge(losses: Sequence[float], how: str) -> Outcome:
    evidence = {"losses": [round(loss, 4) if math.isfinite(loss) else None for loss in losses]}
    for step, loss in enumerate(losses, 1):
        if not math.isfinite(loss):
            return Outcome(f"The loss is {loss} at step {step}, training {how}.", "fail", evidence)
    change = f"{losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} BF16 steps {how}"
    if sum(losses[-_WINDOW:]) > (1 - _LEAST_FALL) * sum(losses[:_WINDOW]):
        return Outcome(f"The loss did not fall by {_LEAST_FALL:.0%}: {change}.", "fail", evidence)
    return Outcome(f"The loss fell from {change}.", evidence=evidence)
