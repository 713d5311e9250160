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


CODE_FILE = re.compile(r"\.(py|so[.0-9]*)$")
# Wheels carry these by accident, and nothing imports them.
STRAY_MODULE = re.compile(
    r"tests?|testing|docs?|examples?|samples?|bench(marks?)?|scripts?|build|setup|conftest|build_backend|build_utils"
    r"|build_tools|csrc|include|third_?party|3rdparty|\w+_tests?|tests?_\w+"
)


@dataclass(frozen=True)
class Optional:
    """A library that its package can do without, though its files do not show that."""

    package: str
    pattern: str
    reason: str


OPTIONAL = (
    Optional("torchao", r"_C_cutlass_\d+a", "torchao loads it only on that GPU"),
    Optional("vllm", r"_vllm_fa3_C|_flashmla", "vLLM uses that attention backend only where it is supported"),
    Optional("sgl-kernel", r"flash_ops|flashmla_ops", "SGLang uses that attention backend only where it is supported"),
    Optional("sglang-kernel", r"flash_ops|flashmla_ops", "SGLang uses that backend only where it is supported"),
)

# Warnings that are true of a package as NVIDIA ships it, and that no user can act on. By package and verdict.
EXPECTED = {
    ("nvidia-cublas", "stranded"): "cuBLAS picks among its kernels at run time",
    ("nvidia-cublas-cu12", "stranded"): "cuBLAS picks among its kernels at run time",
    ("nvidia-cufile", "ptx-only"): "it is a few small kernels, used only by GPUDirect Storage",
    ("nvidia-cufile-cu12", "ptx-only"): "it is a few small kernels, used only by GPUDirect Storage",
}


def remedy(package: str, gpu: Gpu) -> str:
    """Says how to get code for this GPU, using the package's own build settings."""
    if package.startswith("nvidia-") or package == "torch":
        return f"Use a release or a CUDA build of {package} that supports {gpu.sm}."
    if package.startswith("transformer-engine"):
        setting = f"{gpu.family} in NVTE_CUDA_ARCHS (before 2.9, {gpu.capability}a too)"
    else:
        setting = {
            "flash-attn": f"{gpu.generation} in FLASH_ATTN_CUDA_ARCHS",
            "flashinfer-jit-cache": f"{gpu.specific_arch} in FLASHINFER_CUDA_ARCH_LIST",
            "bitsandbytes": f"{gpu.capability} in CMake's COMPUTE_CAPABILITY",
            "mamba-ssm": f"{gpu.sm} added to the list in its setup.py",
            "causal-conv1d": f"{gpu.sm} added to the list in its setup.py",
            "": f"-gencode arch=compute_{gpu.capability},code={gpu.sm}",
        }.get(package, f"{gpu.arch} in TORCH_CUDA_ARCH_LIST, or in the list that its build reads")
    return f"Use a release that has {gpu.sm} code, or build it from source with {setting}."
