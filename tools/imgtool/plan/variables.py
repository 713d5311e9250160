"""The architecture set in each build system's own syntax, as read from its build scripts."""

from imgprobe.arch import ArchSet
from imgtool.plan.model import Pairs


def for_arch(arch: ArchSet) -> Pairs:
    # Transformer Engine makes sm_103a code for the entry 100, and flash-attn ignores 103.
    families = ";".join(dict.fromkeys(str(gpu.family) for gpu in arch.gpus))
    cmake = (f"{e.gpu.capability}{'a' * e.specific}{'' if e.ptx else '-real'}" for e in arch.entries)
    return (
        ("TORCH_CUDA_ARCH_LIST", " ".join(map(str, arch.entries))),
        ("NVTE_CUDA_ARCHS", families),
        ("FLASH_ATTN_CUDA_ARCHS", families),
        ("FLASHINFER_CUDA_ARCH_LIST", " ".join(gpu.arch + "a" * gpu.has_specific_code for gpu in arch.gpus)),
        ("CUDAARCHS", ";".join(cmake)),
    )
