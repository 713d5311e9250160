"""What is known of each GPU architecture. Adding one is adding a row."""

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
    """The entry that covers it in Transformer Engine's and flash-attn's lists, from their build scripts."""

    @property
    def arch(self) -> str:
        return f"{self.capability // 10}.{self.capability % 10}"

    @property
    def sm(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_specific_code(self) -> bool:
        """Whether there is an `a` variant, whose code loads on exactly this architecture."""
        return self.capability >= 90

    @property
    def triton_sm(self) -> str:
        """The name that Triton hands to its assembler."""
        return f"{self.sm}a" if self.has_specific_code else self.sm


GPUS = (
    Gpu(80, ("A100",), (11, 0), "mma.sync", 80),
    Gpu(90, ("H100", "H200", "GH200"), (12, 0), "wgmma", 90),
    Gpu(100, ("B200", "GB200"), (12, 8), "tcgen05", 100),
    Gpu(103, ("B300", "GB300"), (12, 9), "tcgen05", 100),
)
BY_ARCH = {gpu.arch: gpu for gpu in GPUS}

# These systems pair the GPU with a Grace CPU.
ARM_SYSTEMS = ("GH200", "GB200", "GB300")
