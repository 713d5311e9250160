"""What is known of torch releases, drivers and bad combinations. Triton's releases are in imgprobe."""

from dataclasses import dataclass

from imgprobe.versions import Version

# From the wheels on PyPI: what they depend on, and what torch.utils.cpp_extension accepts.
NEWEST_TORCH = (2, 16)
FIRST_TORCH_TO_ACCEPT = {100: (2, 7), 103: (2, 8)}
FIRST_TORCH_WITH_NVRTC = {100: (2, 8), 103: (2, 11)}
FIRST_TORCH_WITH_CUDA_ON_ARM = (2, 11)

# From NVIDIA's release notes: the oldest driver that loads code of each CUDA major.
DRIVER_FOR_CUDA = {12: 525, 13: 580}
DRIVER_FOR_GPU = {100: 570}
# Inferred from which drivers list these GPUs, so falling short is only a warning.
LIKELY_DRIVER_FOR_GPU = {103: 580}

# Their -cu12 and -cu13 wheels write the same paths. The toolkit's own libraries do not, and may stand side by side.
SAME_PATH = ("nvidia-cudnn", "nvidia-cusparselt", "nvidia-nccl", "nvidia-nvshmem", "transformer-engine")


@dataclass(frozen=True)
class BadPair:
    first: tuple[str, Version]
    second: tuple[str, Version]
    reason: str
    remedy: str


BAD_PAIRS = (
    BadPair(
        ("torch", (2, 16)),
        ("transformer-engine", (2, 21)),
        "its extension includes ProcessGroupNCCL.hpp, which that torch no longer has",
        "Use torch 2.15 with Transformer Engine 2.21.",
    ),
)
