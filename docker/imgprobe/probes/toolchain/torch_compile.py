"""One torch.compile, which proves that this torch, this Python and this Triton work together."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from typing import Any

from imgprobe.gpus import Gpu
from imgprobe.harness.steps import Outcome, StepFailed, Unsupported
from imgprobe.probes.common import comparison
from imgprobe.system.venvs import Venv

ID = "toolchain.torch-compile"
REMEDY = (
    "Install the Triton and sympy releases that this torch requires, or another torch. "
    "The evidence has the end of the log."
)


def on_cpu(venv: Venv) -> Outcome:
    """Inductor hands a lone matmul to torch's own kernel, so this needs no C++ compiler and takes only seconds."""
    try:
        import torch
    except Exception as error:
        return Outcome(f"torch.compile was not tried, because torch does not import: {error}", "skip")
    try:
        # Tracing inductor's library of patterns would take longer than all the rest.
        error_size = _compile_and_compare(venv, lambda x, y: x @ y, "cpu", {"pattern_matcher": False})
    except Exception as error:
        if "InvalidCxxCompiler" in repr(error):
            raise Unsupported("on the CPU this torch needs a C++ compiler, which GPU code does not.") from error
        raise
    message = f"torch.compile of torch {torch.__version__} takes a matmul through dynamo and inductor on the CPU."
    return Outcome(message, evidence={"error": error_size})


def on_gpu(venv: Venv, gpu: Gpu) -> Outcome:
    if not venv.has("torch") or not venv.has("triton"):
        return Outcome("On a GPU, torch.compile needs both torch and Triton, and this venv lacks one.", "skip")
    error_size = _compile_and_compare(venv, lambda x, y: (x.sin() + y * 2).sum(1), comparison.gpu_device(gpu), {})
    message = f"torch.compile makes a Triton kernel that runs on {gpu.sm} and matches eager torch."
    return Outcome(message, evidence={"error": error_size})


def _compile_and_compare(
    venv: Venv, function: Callable[[Any, Any], Any], device: str, options: dict[str, Any]
) -> float:
    # Inductor would otherwise start a pool of workers, and build a test program for each of the CPU's vector units.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="0")
    # Some releases look up the user's name as they load. `imports.user` is the finding for a user who has none.
    os.environ.setdefault("USER", "imgprobe")
    import torch

    if not hasattr(getattr(torch, "compiler", None), "is_compiling"):
        raise Unsupported("the check needs torch 2.3 or later.")
    for variable in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(variable) == "1":
            raise Unsupported(f"{variable}=1 turns it off.")

    def traced(x: Any, y: Any) -> tuple[Any, bool]:
        return function(x, y), torch.compiler.is_compiling()

    try:
        compiled = torch.compile(traced, fullgraph=True, options=options)
    except RuntimeError as error:
        if "not supported on Python" not in str(error):
            raise
        remedy = (
            f"Use an earlier Python than {platform.python_version()}, or a later torch than {venv.version('torch')}."
        )
        raise StepFailed(str(error), remedy) from None
    torch.manual_seed(0)
    x, y = torch.randn(64, 64), torch.randn(64, 64)
    result, was_compiled = compiled(x.to(device), y.to(device))
    if not was_compiled:
        remedy = "Unset TORCHDYNAMO_SUPPRESS_ERRORS, and verify again to see the error that it hides."
        raise StepFailed("torch fell back to eager mode", remedy)
    return comparison.compare("the compiled function", result, function(x, y), 1e-3)
