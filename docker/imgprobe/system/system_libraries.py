"""Which apt package or wheel provides a shared library that a wheel expects to find."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

# Package names are those of Debian 13 and Ubuntu 24.04. apt maps a name to its `t64` successor by itself.
_APT = {
    r"lib(av(codec|device|filter|format|util)|sw(resample|scale))": "ffmpeg",
    r"libGL": "libgl1",
    r"libEGL": "libegl1",
    r"libOpenGL": "libopengl0",
    r"libGLU": "libglu1-mesa",
    r"libOSMesa": "libosmesa6",
    r"libg(lib|thread|object|module|io)-2\.0": "libglib2.0-0",
    r"libibverbs": "libibverbs1",
    r"lib(mlx5|efa)": "ibverbs-providers",
    r"libmpi": "openmpi-bin",
    r"libsndfile": "libsndfile1",
    r"libsox": "libsox3",
    r"libz": "zlib1g",
    r"libOpenCL": "ocl-icd-libopencl1",
}
# Debian names most library packages after the library and its major version. These were checked against its index.
_NAMED_BY_POLICY = re.compile(
    r"lib(X11|Xext|Xrender|SM|ICE|xcb|atomic|gomp|gfortran|numa|rdmacm|ibumad|fabric|hwloc|vulkan|zstd|lz4|tbb|curl|heif)"
)
_WHEELS = {
    r"libcudart": "nvidia-cuda-runtime",
    r"libnvrtc(-builtins)?": "nvidia-cuda-nvrtc",
    r"libcupti": "nvidia-cuda-cupti",
    r"libcublas(Lt)?": "nvidia-cublas",
    r"libcufft": "nvidia-cufft",
    r"libcufile": "nvidia-cufile",
    r"libcurand": "nvidia-curand",
    r"libcusolver": "nvidia-cusolver",
    r"libcusparse": "nvidia-cusparse",
    r"libnvJitLink": "nvidia-nvjitlink",
    r"libnvjpeg": "nvidia-nvjpeg",
    r"libnpp\w*": "nvidia-npp",
    r"libcudnn\w*": "nvidia-cudnn",
    r"libcusparseLt": "nvidia-cusparselt",
    r"libcutensor\w*": "cutensor",
    r"libnccl": "nvidia-nccl",
    r"libnvshmem\w*": "nvidia-nvshmem",
}


def _lookup(table: dict[str, str], library: str) -> str | None:
    stem = library.partition(".so")[0]
    return next((package for pattern, package in table.items() if re.fullmatch(pattern, stem)), None)


def apt_package(library: str) -> str | None:
    stem, _, major = library.partition(".so.")
    if major.isdigit() and _NAMED_BY_POLICY.fullmatch(stem):
        separator = "-" if stem[-1].isdigit() else ""
        return f"{stem.lower()}{separator}{major}"
    return _lookup(_APT, library)


def describe(libraries: Iterable[str]) -> str:
    """The libraries' names, with FFmpeg's many called by the name that people know."""
    names = ["FFmpeg" if apt_package(library) == "ffmpeg" else library for library in libraries]
    return ", ".join(dict.fromkeys(names))


def remedy(libraries: Iterable[str], package: str = "") -> str:
    """How to get the libraries that a package lacks."""
    libraries = list(libraries)
    apt = sorted({name for library in libraries if (name := apt_package(library))})
    wheels = sorted({name for library in libraries if (name := _lookup(_WHEELS, library))})
    unknown = [library for library in libraries if not apt_package(library) and not _lookup(_WHEELS, library)]
    steps = []
    if wheels:
        steps.append(
            f"Install a build of {package or 'the package'} for this venv's CUDA version, "
            f"or NVIDIA's {' and '.join(wheels)} wheel for the CUDA version that it was built with."
        )
    if apt:
        steps.append(f"Add apt = {json.dumps(apt)} to imgtool.toml, or run `apt-get install {' '.join(apt)}`.")
    if apt and package.startswith("opencv-") and not package.endswith("-headless"):
        steps.append(f"Or use {package}-headless, which needs none of them.")
    if any(library.startswith(("libtorch", "libc10")) for library in unknown):
        steps.append(f"Install the CUDA build of torch that {package or 'the package'} was built for.")
    elif unknown:
        steps.append(
            f"Install the package that provides {', '.join(unknown)}; `apt-file search {unknown[0]}` finds it."
        )
    return " ".join(steps)
