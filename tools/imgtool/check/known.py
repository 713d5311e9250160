"""What is known of torch releases and bad combinations. Triton's releases and drivers are in imgprobe."""

from dataclasses import dataclass

from imgprobe.versions import Version

# From the wheels on PyPI: what they depend on, and what torch.utils.cpp_extension accepts.
NEWEST_TORCH = (2, 16)
FIRST_TORCH_TO_ACCEPT = {100: (2, 7), 103: (2, 8)}
FIRST_TORCH_WITH_NVRTC = {100: (2, 8), 103: (2, 11)}
FIRST_TORCH_WITH_CUDA_ON_ARM = (2, 11)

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
