"""What is known of each GPU architecture. Adding one is adding a row here, and one in simulation/hardware.py."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Gpu:
    capability: int
    """The compute capability without its dot: 103 is 10.3."""
    names: tuple[str, ...]
    first_cuda: tuple[int, int]
    """The first toolkit that knows the architecture, from NVIDIA's release notes."""
    tensor_core: str
    """The PTX instruction that a tensor-core matmul uses, as seen in Triton's output."""
    family: int
    """The entry that covers it in Transformer Engine's list, from its CMakeLists.txt."""
    precisions: tuple[str, ...] = ()
    """The precisions below BF16 that Transformer Engine 2.21 allows on it, from its quantization.py."""
    first_torch: tuple[int, ...] = ()
    """The first torch that accepts it in TORCH_CUDA_ARCH_LIST, from cpp_extension.py in the wheels on PyPI."""
    first_driver: int = 0
    """The first driver that knows the architecture, which is the one that came with `first_cuda`."""
    likely_driver: int = 0
    """The first driver that lists its boards, if that is later. It is inferred, so falling short is a warning."""

    @property
    def arch(self) -> str:
        return f"{self.capability // 10}.{self.capability % 10}"

    @property
    def sm(self) -> str:
        return f"sm_{self.capability}"

    @property
    def generation(self) -> int:
        """The first architecture of its major version. flash-attn's setup.py knows only these."""
        return self.capability // 10 * 10

    @property
    def has_specific_code(self) -> bool:
        """Whether there is an `a` variant, whose code loads on exactly this architecture."""
        return self.capability >= 90

    @property
    def specific_arch(self) -> str:
        return f"{self.arch}a" if self.has_specific_code else self.arch

    @property
    def triton_sm(self) -> str:
        """The name that Triton hands to its assembler."""
        return f"{self.sm}a" if self.has_specific_code else self.sm


_EVERY_PRECISION = ("fp8", "mxfp8", "nvfp4")
# The names are from NVIDIA's list of CUDA GPUs. VR200 is from the profile of that name in NVIDIA/k8s-test-infra.
GPUS = (
    Gpu(80, ("A100",), (11, 0), "mma.sync", 80),
    Gpu(86, ("A40", "A10", "RTX A6000", "RTX 3090"), (11, 1), "mma.sync", 80),
    Gpu(89, ("L40S", "L40", "L4", "RTX 4090"), (11, 8), "mma.sync", 89, ("fp8",)),
    Gpu(90, ("H100", "H200", "GH200"), (12, 0), "wgmma", 90, ("fp8",)),
    Gpu(100, ("B200", "GB200"), (12, 8), "tcgen05", 100, _EVERY_PRECISION, (2, 7), 570),
    Gpu(103, ("B300", "GB300"), (12, 9), "tcgen05", 100, _EVERY_PRECISION, (2, 8), likely_driver=580),
    Gpu(107, ("VR200",), (13, 4), "tcgen05", 100, _EVERY_PRECISION, (2, 14), 615),
    # Triton uses mma.sync here before 3.7, and tcgen05.mma from then on.
    Gpu(110, ("Thor",), (13, 0), "mma", 110, _EVERY_PRECISION, (2, 9), 580),
    Gpu(120, ("RTX PRO 6000", "RTX 5090"), (12, 8), "mma.sync", 120, ("fp8", "nvfp4"), (2, 7), 570),
    Gpu(121, ("GB10", "DGX Spark"), (12, 9), "mma.sync", 120, ("fp8", "nvfp4"), (2, 8), 575, 580),
)
BY_ARCH = {gpu.arch: gpu for gpu in GPUS}

# These systems pair the GPU with an Arm CPU.
ARM_SYSTEMS = ("GH200", "GB200", "GB300", "VR200", "Thor", "GB10", "DGX Spark")

# The NVRTC that torch's wheels on PyPI depend on, from each release that changed it.
_NVRTC_OF_TORCH = {(2, 8): (12, 8), (2, 11): (13, 0), (2, 15): (13, 2)}


def first_torch_with_nvrtc(gpu: Gpu) -> tuple[int, int] | None:
    """Return the first torch on PyPI whose NVRTC knows the GPU, if there is one."""
    return next((torch for torch, nvrtc in _NVRTC_OF_TORCH.items() if nvrtc >= gpu.first_cuda), None)
