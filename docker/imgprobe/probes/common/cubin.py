"""A compiler's exit status does not show what it made, so the probes look."""

from __future__ import annotations

from imgprobe.binaries import fatbin
from imgprobe.binaries.elf import EM_CUDA, ByteSource, Elf
from imgprobe.gpus import Gpu
from imgprobe.harness.steps import StepFailed


def check(data: bytes, gpu: Gpu) -> None:
    elf = Elf(ByteSource.of_bytes(data))
    if elf.machine != EM_CUDA:
        raise StepFailed("the compiler's output is not a cubin")
    if (code := fatbin.of_cubin(elf)).capability != gpu.capability:
        raise StepFailed(f"the compiler's output is for {code}, not {gpu.sm}")
