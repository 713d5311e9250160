"""What each Triton release ships and can serve. It predicts and explains; measuring the venv decides.

Established by reading the x86-64 wheels on PyPI, and compiling an elementwise kernel and a matmul for sm_90, sm_100
and sm_103 with the bundled assemblers and with those of CUDA 12.8, 12.9, 13.0 and 13.5. The matmul was compiled for
the other architectures with the assemblers of CUDA 12.9 and 13.4.
"""

from __future__ import annotations

from dataclasses import dataclass

from imgprobe import versions
from imgprobe.gpus import Gpu
from imgprobe.versions import Version

PTXAS = "ptxas"
BLACKWELL = "ptxas-blackwell"
VARIABLES = {PTXAS: "TRITON_PTXAS_PATH", BLACKWELL: "TRITON_PTXAS_BLACKWELL_PATH"}
# A Dockerfile cannot unset a variable, and Triton refuses an empty one. It passes over a file that does not exist,
# so this value leaves each venv to its own entry.
PER_VENV = "/per-venv"


@dataclass(frozen=True)
class Release:
    version: Version
    """Every release that begins with these numbers."""
    torch: str
    """The first torch on PyPI that depends on it."""
    bundled: dict[str, Version]
    blackwell_from: int = 100
    accepts_cuda13: bool = True
    aborts_on: tuple[int, ...] = ()
    """Capabilities for which Triton's own compiler cannot make tensor-core code, whatever the assembler."""

    def slot(self, gpu: Gpu) -> str:
        return BLACKWELL if BLACKWELL in self.bundled and gpu.capability >= self.blackwell_from else PTXAS

    def accepts(self, assembler: Version) -> bool:
        return self.accepts_cuda13 or assembler < (13,)


RELEASES = (
    Release(
        (3, 3, 1), "2.7.1", {PTXAS: (12, 4, 99), BLACKWELL: (12, 8, 61)}, accepts_cuda13=False, aborts_on=(103, 107)
    ),
    Release((3, 4), "2.8.0", {PTXAS: (12, 8, 93)}, accepts_cuda13=False, aborts_on=(107,)),
    Release((3, 5, 0), "2.9.0", {PTXAS: (12, 8, 93)}, aborts_on=(103, 107)),
    Release((3, 5, 1), "2.9.1", {PTXAS: (12, 8, 93)}, aborts_on=(107,)),
    Release((3, 6), "2.10.0", {PTXAS: (12, 8, 93), BLACKWELL: (12, 9, 86)}, aborts_on=(107,)),
    Release((3, 7), "2.12.0", {PTXAS: (12, 8, 93), BLACKWELL: (13, 1, 80)}, aborts_on=(107,)),
    Release((3, 8), "2.14.0", {PTXAS: (12, 9, 86), BLACKWELL: (13, 3, 33)}),
    Release((3, 9), "2.15.0", {PTXAS: (12, 9, 86), BLACKWELL: (13, 4, 59)}, blackwell_from=90),
)


def lookup(triton: str) -> Release | None:
    version = versions.parse(triton)
    return next((release for release in RELEASES if version[: len(release.version)] == release.version), None)


def upgrade_needed(triton: str, gpu: Gpu) -> str | None:
    """The remedy where this release is known to abort for the GPU: the first from which none does."""
    release = lookup(triton)
    if not release or gpu.capability not in release.aborts_on:
        return None
    last_bad = max(i for i, each in enumerate(RELEASES) if gpu.capability in each.aborts_on)
    good = RELEASES[last_bad + 1]
    return f"Use Triton {versions.show(good.version)} (torch {good.torch}) or later. No ptxas fixes {triton}."
