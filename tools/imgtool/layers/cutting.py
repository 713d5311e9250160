"""Cuts a lock into layers, so that changing one package rebuilds and pushes little else."""

import re
import zlib
from collections.abc import Sequence

from imgtool.locks import Package
from imgtool.plan import LARGE, Layer, PlannedVenv, WheelSet, size, stage_name, toolkits

SMALL = 2 * 2**20
BUCKETS = 8
SMALL_BUCKETS = 4
CUDA_BUCKETS = 2
# Overlay file systems stop at about 125 layers, and the base and the other stages need some.
MOST_LARGE_LAYERS = 32
# NVIDIA's framework images have about 67 layers of their own, under any mirror's name.
_DEEP_BASE = re.compile(r"(.*/)?nvidia/(pytorch|nemo[\w-]*|jax|vllm|sglang|tritonserver|tensorrt[\w/-]*)[:@]")
_MOST_ON_A_DEEP_BASE = 12
# What linking the toolkit and measuring Triton read, besides Triton's own requirements.
_OF_CUDA = re.compile(r"nvidia-.*|cuda-toolkit|torch")


def cut(venvs: Sequence[PlannedVenv], base: str = "") -> tuple[Layer, ...]:
    """Return a layer for each large wheel, and buckets for the rest. No package's bucket depends on another's."""
    sizes = {(p.name, p.version): size(p) for venv in venvs for p in venv.packages if p.wheels}
    by_size = sorted((key for key in sizes if sizes[key] >= LARGE), key=lambda key: (-sizes[key], key))
    large = set(by_size[: _MOST_ON_A_DEEP_BASE if _DEEP_BASE.match(base) else MOST_LARGE_LAYERS])

    # Compiles need these. As the lowest layers, they are unpacked once for the compiles and for the image.
    of_torch = {each.name for venv in venvs for each in venv.with_requirements(["torch"])}
    of_toolkit = {each.name for venv in venvs for each in venv.with_requirements(toolkits.PARTS)}

    contents: dict[tuple[int, int, str], dict[int, list[Package]]] = {}
    for index, venv in enumerate(venvs):
        of_triton = {each.name for each in venv.with_requirements(["triton", "pytorch-triton"])}
        for package in (each for each in venv.packages if each.wheels):
            number = zlib.crc32(package.name.encode())
            if (package.name, package.version) in large:
                # NVIDIA's libraries change less often than what is built on them.
                rank = 0 if package.name in of_torch else 1 if package.name in of_toolkit else 2
                key = (rank, 0 if package.name.startswith("nvidia-") else 1, f"wheel-{package.name}-{package.version}")
            elif package.name in of_triton or _OF_CUDA.fullmatch(package.name):
                key = (3, 0, f"bucket-cuda-{number % CUDA_BUCKETS}")
            elif sizes[package.name, package.version] >= SMALL:
                key = (4, 0, f"bucket-{number % BUCKETS}")
            else:
                # Most changes are to these, and then there is little to push, or to unpack above them.
                key = (5, 0, f"bucket-small-{number % SMALL_BUCKETS}")
            contents.setdefault(key, {}).setdefault(index, []).append(package)
    layers = []
    for (rank, _, name), by_venv in sorted(contents.items()):
        parts = tuple(WheelSet(venvs[index], tuple(packages)) for index, packages in by_venv.items())
        layers.append(Layer(stage_name(name), parts, large=rank < 3, unread=rank > 3))
    return tuple(layers)
