"""The kernels that Transformer Engine (TE) compiles at run time, with NVRTC and with Triton."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from functools import partial

from imgprobe.gpus import Gpu
from imgprobe.harness.steps import GPU_REMEDY, Context, Outcome, Step
from imgprobe.probes import triton
from imgprobe.probes.common import comparison, nvrtc
from imgprobe.probes.te import calls, nvrtc_kernels, triton_kernels

# Each of these would let a call succeed without the compile that it is here to trigger.
_BYPASSES = ("NVTE_DISABLE_NVRTC", "NVTE_NORM_FWD_USE_CUDNN", "NVTE_NORM_BWD_USE_CUDNN")


def _load() -> None:
    # torch comes first: it loads the CUDA libraries that TE's own depend on.
    importlib.import_module("torch")
    importlib.import_module("transformer_engine.pytorch")


def steps(context: Context) -> Iterator[Step]:
    try:
        _load()
    except (ImportError, OSError) as error:
        if "libcuda.so.1: cannot open" not in str(error):
            raise
        skip = Outcome("This TE needs the NVIDIA driver merely to load, and none is present.", "skip")
        yield Step.settled("te.start", None, skip)
        return
    version = context.venv.version("transformer_engine") or ""
    for gpu in context.gpus:
        remedy = (
            f"{nvrtc.remedy(gpu)} TE also needs that CUDA's headers, in CUDA_HOME or NVTE_CUDA_INCLUDE_DIR: "
            "cuda-toolkit[cudart,crt,cccl] has them."
        )
        run = partial(nvrtc_kernels.compile_kernels, context.venv, gpu)
        yield Step("te.nvrtc", gpu, "compiled", f"Compiling TE {version}'s NVRTC kernels for {gpu.sm}", remedy, run)
        if context.venv.has("triton"):
            assembler = triton.assess(context.venv, gpu)
            doing = f"Compiling TE {version}'s Triton kernels for {gpu.sm}"
            remedy = triton.compile_remedy(context.venv, gpu, assembler)
            run = partial(triton_kernels.compile_kernels, gpu)
            yield Step("te.triton", gpu, "compiled", doing, remedy, run, assembler.evidence)


def gpu_steps(context: Context) -> Iterator[Step]:
    (gpu,) = context.gpus
    yield Step("te.run", gpu, "ran", f"Running TE's kernels on {gpu.sm}", GPU_REMEDY, partial(_run, gpu))


def _run(gpu: Gpu) -> Outcome:
    for variable in _BYPASSES:
        os.environ.pop(variable, None)
    _load()
    device = comparison.gpu_device(gpu)
    errors = {}
    for call in (*calls.NVRTC_CALLS, *calls.TRITON_CALLS):
        errors.update(calls.check(call(device)))
    return Outcome("TE's NVRTC and Triton kernels run and match torch.", evidence={"errors": errors})
