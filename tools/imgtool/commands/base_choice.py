"""The base images that `init` chooses when the packages need nvcc or torch from the base."""

from collections.abc import Sequence

from imgprobe.gpus import Gpu
from imgprobe.versions import Version, parse
from imgtool.plan.model import PlannedVenv

WITH_TORCH = "nvcr.io/nvidia/pytorch:26.06-py3"
PYTHON_WITH_TORCH = "3.12"
_WITH_NVCC: dict[Version, str] = {
    (12, 6): "nvidia/cuda:12.6.3-devel-ubuntu24.04",
    (12, 8): "nvidia/cuda:12.8.1-devel-ubuntu24.04",
    (12, 9): "nvidia/cuda:12.9.1-devel-ubuntu24.04",
    (13, 0): "nvidia/cuda:13.0.1-devel-ubuntu24.04",
    (13, 2): "nvcr.io/nvidia/cuda-dl-base:26.05-cuda13.2-devel-ubuntu24.04",
}


def cuda_of(venv: PlannedVenv) -> Version:
    """Return the release of the venv's CUDA runtime, or nothing if it has none."""
    names = ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")
    of_torch = [name for name in names if name in venv.requires.get("torch", ())]
    return next((parse(venv.versions[name])[:2] for name in of_torch or names if name in venv.versions), ())


def with_nvcc(venvs: Sequence[PlannedVenv], gpus: Sequence[Gpu]) -> str:
    """torch compiles extensions only with an nvcc of its own major. Within that, nvcc must know every target."""
    runtime = next(filter(None, map(cuda_of, venvs)), (13, 0))
    needed = max([runtime, *(gpu.first_cuda for gpu in gpus)])
    releases = [each for each in _WITH_NVCC if each[0] == runtime[0]] or list(_WITH_NVCC)
    return _WITH_NVCC[next((each for each in releases if each >= needed), releases[-1])]
