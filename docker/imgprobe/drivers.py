"""Which NVIDIA driver loads what, from NVIDIA's release notes."""

from __future__ import annotations

import re

from imgprobe import versions
from imgprobe.errors import BadInput
from imgprobe.findings import Status
from imgprobe.gpus import Gpu
from imgprobe.versions import Version, show

# Cubins of any release of a CUDA major load on its first driver.
_FOR_CUDA = {12: 525, 13: 580}
_FIRST_WITH_CUDA = {
    (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550, (12, 5): 555, (12, 6): 560, (12, 7): 565,
    (12, 8): 570, (12, 9): 575, (13, 0): 580, (13, 1): 590, (13, 2): 595, (13, 3): 610, (13, 4): 615,
}  # fmt: skip
# PTX is compiled by the driver, so it needs the one that came with its own toolkit.
_FOR_PTX = {
    (8, 0): 525, (8, 1): 530, (8, 2): 535, (8, 3): 545, (8, 4): 550, (8, 5): 555, (8, 6): 565, (8, 7): 570,
    (8, 8): 575, (9, 0): 580, (9, 1): 590, (9, 2): 595, (9, 3): 610, (9, 4): 615,
}  # fmt: skip


def parse(text: str) -> Version:
    if not re.fullmatch(r"[Rr]?[0-9]{3,4}(\.[0-9]+)*", text.strip()):
        raise BadInput(f"{text!r} is not a driver version.", "Give --driver what nvidia-smi shows, such as 580.65.06.")
    return versions.parse(text.strip().lstrip("Rr"))


def for_cuda(major: int) -> int:
    """The oldest driver that runs this CUDA, or 0 if that is not known."""
    return _FOR_CUDA.get(major, 0)


def cuda_of(driver: Version) -> Version:
    """Return the newest CUDA that the driver offers."""
    return max((cuda for cuda, first in _FIRST_WITH_CUDA.items() if first <= driver[0]), default=(11, 8))


def for_ptx(isa: Version) -> int:
    """The oldest driver that compiles it. For a version past the table, the newest that is known to be needed."""
    return max((driver for known, driver in _FOR_PTX.items() if known <= isa), default=0)


def judge(cuda_major: int, gpu: Gpu, driver: Version) -> tuple[Status, str, str | None]:
    """Returns the status, message and remedy for running this CUDA on this GPU and driver."""
    if cuda_major > max(_FOR_CUDA):
        return "warn", f"CUDA {cuda_major} is not in imgtool's table of drivers.", "See NVIDIA's release notes."
    needed = max(_FOR_CUDA.get(cuda_major, 0), gpu.first_driver)
    likely = gpu.likely_driver
    said = f"CUDA {cuda_major} on {gpu.sm} needs driver {needed} or later, and this one is {show(driver)}."
    if driver[0] < needed:
        older = ", or use a CUDA 12 build of torch" if cuda_major > 12 and gpu.first_cuda < (13,) else ""
        return "fail", said, f"Upgrade the driver to {max(needed, likely)}{older}."
    if driver[0] < likely:
        return "warn", f"{said} The GPU itself appears to need {likely}.", f"Use {likely} or later."
    return "pass", said, None
