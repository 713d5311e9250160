"""Compiles Transformer Engine's Triton kernels with no GPU, by making the calls of the GPU step and launching none."""

from __future__ import annotations

import functools
from typing import Any

from imgprobe.gpus import Gpu
from imgprobe.harness.steps import Outcome
from imgprobe.probes.common import cubin
from imgprobe.probes.te import calls


class _CompileOnly:
    """Stands in for Triton's driver, and keeps what each launch would have run."""

    def __init__(self) -> None:
        self.capability = 0
        self.cubins: dict[str, bytes] = {}
        self.compiling = False

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps compiled kernels by device, so each target is one

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def skip_autotuning() -> None:
    """Timing needs a GPU, so every tuned kernel takes its first configuration."""
    from triton.runtime.autotuner import Autotuner

    tuned_run = Autotuner.run

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.configs = self.configs[:1]
        return tuned_run(self, *args, **kwargs)

    Autotuner.run = run


@functools.cache
def _install() -> _CompileOnly:
    import triton
    from triton.runtime.jit import JITFunction

    from imgprobe.probes.megatron import cpu_shims

    driver = _CompileOnly()
    launch = JITFunction.run

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        driver.compiling = True
        kernel = launch(self, *args, **{**kwargs, "warmup": True})
        driver.compiling = False
        driver.cubins[kernel.name] = kernel.asm["cubin"]
        return kernel

    triton.runtime.driver.set_active(driver)
    JITFunction.run = run
    skip_autotuning()
    cpu_shims.for_te()
    return driver


def compile_kernels(gpu: Gpu) -> Outcome:
    driver = _install()
    driver.capability, driver.cubins, driver.compiling = gpu.capability, {}, False
    out_of_reach = []
    for call in calls.TRITON_CALLS:
        try:
            call("cpu")
        except Exception as error:
            if driver.compiling:
                raise
            out_of_reach.append(f"{call.__name__} ({type(error).__name__}: {error})")
    for made in driver.cubins.values():
        cubin.check(made, gpu)

    missed = f"This TE's layout differs, so these need a GPU: {'; '.join(out_of_reach)}."
    if not driver.cubins:
        return Outcome(missed if out_of_reach else "This TE made no Triton launch for these calls.", "skip")
    message = f"{len(driver.cubins)} of TE's Triton kernels compile for {gpu.sm}."
    evidence = {"kernels": sorted(driver.cubins)}
    return Outcome(f"{message} {missed}", "warn", evidence) if out_of_reach else Outcome(message, evidence=evidence)
