"""The architecture set in each build system's own syntax, as read from its build scripts."""

from imgprobe.arch import ArchSet
from imgtool.config.schema import ArchVariable
from imgtool.plan import Pairs

# NVIDIA's container runtime and enroot inject no driver without these.
DRIVER: Pairs = (("NVIDIA_VISIBLE_DEVICES", "all"), ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"))


def for_arch(arch: ArchSet) -> Pairs:
    # Transformer Engine 2.9 and later makes sm_103a code for the entry 100, and flash-attn ignores 103.
    generations = dict.fromkeys(str(gpu.generation) for gpu in arch.gpus)
    return (
        ("TORCH_CUDA_ARCH_LIST", " ".join(map(str, arch.entries))),
        ("NVTE_CUDA_ARCHS", spell(ArchVariable(each="{family}"), arch)),
        ("FLASH_ATTN_CUDA_ARCHS", ";".join(generations)),
        ("FLASHINFER_CUDA_ARCH_LIST", " ".join(gpu.specific_arch for gpu in arch.gpus)),
        ("CUDAARCHS", _for_cmake(arch)),
    )


def _for_cmake(arch: ArchSet) -> str:
    words = []
    for entry in arch.entries:
        word = str(entry.gpu.capability)
        if entry.specific:
            word += "a"
        if not entry.ptx:
            word += "-real"
        words.append(word)
    return ";".join(words)


def for_older_te(arch: ArchSet) -> str:
    """Before 2.9, each Blackwell GPU's own code must be asked for."""
    specific = [f"{gpu.capability}a" for gpu in arch.gpus if gpu.family >= 100]
    return ";".join([spell(ArchVariable(each="{family}"), arch), *specific])


def spell(variable: ArchVariable, arch: ArchSet) -> str:
    texts = (
        variable.each.replace("{arch}", gpu.arch)
        .replace("{number}", str(gpu.capability))
        .replace("{family}", str(gpu.family))
        for gpu in arch.gpus
    )
    return variable.join.join(dict.fromkeys(texts))
