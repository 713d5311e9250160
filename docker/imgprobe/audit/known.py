"""What is known of particular packages, from their wheels and build scripts."""

from __future__ import annotations

import re
from dataclasses import dataclass

from imgprobe.gpus import Gpu

# They call every kernel that they register, so each must load.
STRICT = ("torch", "transformer-engine", "transformer-engine-cu12", "transformer-engine-cu13")

# The container runtime brings these from the host.
DRIVER = re.compile(r"lib(cuda|cudadebugger|nvidia-[\w-]+|nvcuvid|nvoptix)\.so")
# In an image, their device code says nothing of training: the host's driver, and NVIDIA's profilers and samples.
BESIDE_THE_POINT = re.compile(rf"/({DRIVER.pattern}[.0-9]*$|nvidia-[\w-]+$|nsight|Nsight|compute-sanitizer/|extras/)")


@dataclass(frozen=True)
class Optional:
    """A library that its package can do without. What is found is true of the file, and may be harmless."""

    package: str
    pattern: str
    reason: str
    needs_sibling: bool = False
    """It is one of several alternatives, and harmless only if another of them loads."""


OPTIONAL = (
    Optional("bitsandbytes", r"libbitsandbytes_cuda\d+", "bitsandbytes loads the one for torch's CUDA", True),
    Optional("torchao", r"_C_cutlass_\d+a", "torchao loads it only on that GPU"),
    Optional("vllm", r"_vllm_fa3_C|_flashmla", "vLLM uses that attention backend only where it is supported"),
    Optional("sgl-kernel", r"flash_ops|flashmla_ops", "SGLang uses that attention backend only where it is supported"),
    Optional("sgl-kernel", r"/sm\d+/", "SGLang loads the one for the GPU", True),
    Optional("sglang-kernel", r"flash_ops|flashmla_ops", "SGLang uses that backend only where it is supported"),
    Optional("sglang-kernel", r"/sm\d+/", "SGLang loads the one for the GPU", True),
)

# Warnings that are true of a package as NVIDIA ships it, and that no user can act on. By package and verdict.
EXPECTED = {
    ("nvidia-cublas", "stranded"): "cuBLAS picks among its kernels at run time",
    ("nvidia-cublas-cu12", "stranded"): "cuBLAS picks among its kernels at run time",
    ("nvidia-cufile", "ptx-only"): "it is a few small kernels, used only by GPUDirect Storage",
    ("nvidia-cufile-cu12", "ptx-only"): "it is a few small kernels, used only by GPUDirect Storage",
}


def remedy(package: str, gpu: Gpu) -> str:
    """In the package's own terms."""
    if package.startswith("nvidia-") or package == "torch":
        return f"Use a release or a CUDA build of {package} that supports {gpu.sm}."
    if package.startswith("transformer-engine"):
        setting = f"{gpu.family} in NVTE_CUDA_ARCHS (before 2.9, {gpu.capability}a too)"
    else:
        setting = {
            "flash-attn": f"{gpu.family} in FLASH_ATTN_CUDA_ARCHS",
            "flashinfer-jit-cache": f"{gpu.arch}a in FLASHINFER_CUDA_ARCH_LIST",
            "bitsandbytes": f"{gpu.capability} in CMake's COMPUTE_CAPABILITY",
            "mamba-ssm": f"{gpu.sm} added to the list in its setup.py",
            "causal-conv1d": f"{gpu.sm} added to the list in its setup.py",
            "": f"-gencode arch=compute_{gpu.capability},code={gpu.sm}",
        }.get(package, f"{gpu.arch} in TORCH_CUDA_ARCH_LIST, or in the list that its build reads")
    return f"Use a release that has {gpu.sm} code, or build it from source with {setting}."
