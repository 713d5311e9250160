"""What one rank's GPU memory was used for at its peak, how much room is left, and how that is shown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from imgprobe.simulation.hardware import CONTEXT_MEMORY

# NCCL gives a ring, and each peer on NVLink, buffers of 10 and 2 MiB on each of 32 channels. Its log on eight H100s,
# in the issue 1685 of NVIDIA/nccl, shows that.
CONNECTION_MEMORY = 32 * 12 * 2**20
# A real H100 used this much more than the simulated one, in benchmarks/simulation_against_gpu.py.
LIBRARY_MEMORY = 250 * 2**20
TIGHT = 0.05
"""A job that leaves less than this share of the GPU free is tight."""
TORCH_USES = ("weights", "gradients", "optimizer state", "activations", "other buffers")
_MARKS = "WGOABSCN"
_BAR_WIDTH = 60

Fit = Literal["fits", "tight", "does not fit"]


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


@dataclass
class MemoryUse:
    rank: int | None
    device: int
    capacity: int
    peak: int = 0
    """The most that one process had taken from the GPU, with its CUDA context."""
    reserved: int = 0
    """The most that torch's allocator had of that."""
    of_torch: tuple[int, ...] = field(default=(0,) * len(TORCH_USES))
    """The bytes for each of TORCH_USES, when torch's allocations peaked."""
    python_line: str = ""
    connections: int = 0

    @property
    def allocated(self) -> int:
        return sum(self.of_torch)

    @property
    def parts(self) -> dict[str, int]:
        parts = dict(zip(TORCH_USES, self.of_torch, strict=True))
        taken = self.peak - CONTEXT_MEMORY
        slack = max(min(self.reserved, taken) - self.allocated, 0)
        parts["other buffers"] += max(taken - self.allocated - slack, 0)
        allowances = {"context": CONTEXT_MEMORY + LIBRARY_MEMORY, "communication": self.connections * CONNECTION_MEMORY}
        return {**parts, "allocator slack": slack, **allowances}

    @property
    def needed(self) -> int:
        return sum(self.parts.values())

    @property
    def room(self) -> int:
        return self.capacity - self.needed

    @property
    def fit(self) -> Fit:
        """The allowances are estimates, so they alone never make a job too large."""
        return "does not fit" if self.peak > self.capacity else "tight" if self.room < TIGHT * self.capacity else "fits"

    @property
    def title(self) -> str:
        return f"GPU {self.device}" if self.rank is None else f"rank {self.rank}"

    @property
    def verdict(self) -> str:
        if self.fit == "does not fit":
            return f"does not fit, by {gibibytes(-self.room)}"
        return f"{self.fit}, with {gibibytes(self.room) if self.room > 0 else 'nothing'} left"

    def evidence(self) -> dict[str, Any]:
        return {
            **{"rank": self.rank, "device": self.device, "bytes": self.peak, "allocated": self.allocated},
            **{"needed": self.needed, "room": self.room, "fit": self.fit, "parts": self.parts},
            "python_line": self.python_line,
        }

    def describe(self) -> list[str]:
        lines = [
            f"{self.title}: {gibibytes(self.needed)} of {gibibytes(self.capacity)}: {self.verdict}",
            f"  {self._bar()}",
        ]
        for mark, (name, size) in zip(_MARKS, self.parts.items(), strict=True):
            if size >= 0.05 * 2**30:
                lines.append(f"  {mark} {name:16}{gibibytes(size):>11}")
        return lines + [f"  The peak was at {self.python_line}."] * bool(self.python_line)

    def _bar(self) -> str:
        """The bracket closes where the GPU's memory ends."""
        unit, bar, total = max(self.capacity, self.needed) / _BAR_WIDTH, "", 0
        for mark, size in zip(_MARKS, self.parts.values(), strict=True):
            total += size
            bar = bar.ljust(round(total / unit), mark)
        end = round(self.capacity / unit)
        return f"[{bar[:end].ljust(end, '.')}]{bar[end:]}"
