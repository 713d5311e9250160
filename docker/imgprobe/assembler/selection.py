"""The assembler rule, on values alone. A plan applies it to predictions, and a patch to measurements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from imgprobe.gpus import GPUS, Gpu
from imgprobe.versions import Version

Mode = Literal["auto", "toolkit", "bundled"]
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class Assembler:
    path: str
    version: Version
    knows: frozenset[Gpu]

    @classmethod
    def predicted(cls, path: str, version: Version) -> Assembler:
        return cls(path, version, frozenset(gpu for gpu in GPUS if version >= gpu.first_cuda))


@dataclass(frozen=True)
class Slot:
    """One of a Triton's assembler entries, and the targets that Triton sends to it."""

    targets: tuple[Gpu, ...]
    came_with: Version
    bundled: Assembler | None
    """This is None if someone overwrote or removed it."""
    linked: Assembler | None = None
    """What stands in its place now, if anything does."""


def choose(
    mode: Mode,
    slot: Slot,
    toolkits: Sequence[Assembler],
    accepts: Callable[[Version], bool],
    cuda_major: int | None,
    spare: Assembler | None = None,
) -> Assembler | None:
    """The assembler for a slot, or None where the mode has nothing that it may give.

    The spare is taken only if nothing else knows as many of the targets.
    """
    if mode == "bundled":
        return slot.bundled
    if mode == "toolkit":
        return next((a for a in toolkits[:1] if accepts(a.version) and a.knows.issuperset(slot.targets)), None)

    # A downgrade compiles, so no probe would catch the miscompiles that a newer assembler was shipped to fix.
    offered = [a for a in (slot.linked, *toolkits, spare) if a and accepts(a.version) and a.version >= slot.came_with]
    pool = [slot.bundled, *offered] if slot.bundled else offered

    def merit(assembler: Assembler) -> tuple[int, bool, bool, Version]:
        # Code from a 13.x assembler may need a newer driver than the rest of a CUDA 12 venv does.
        keeps_driver = cuda_major != 12 or assembler.version < (13,)
        return len(assembler.knows.intersection(slot.targets)), assembler is not spare, keeps_driver, assembler.version

    # The first of equals wins, so nothing is replaced by its own version.
    return max(pool, key=merit, default=None)
