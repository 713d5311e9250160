"""Errors that everyone meets on a new GPU, by the words that CUDA and its tools use for them."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class KnownError:
    name: str
    pattern: str
    cause: str
    remedy: str


KNOWN = (
    KnownError(
        "no-kernel-image",
        r"no kernel image is available|cudaErrorNoKernelImageForDevice|CUDA_ERROR_NO_BINARY_FOR_GPU",
        "A library contains no code that this GPU can load.",
        "The `audit` probe names the library. Rebuild it with this GPU in --arch, or use a wheel that covers it.",
    ),
    KnownError(
        "unknown-gpu-name",
        r"is not defined for option 'gpu-name'|Unsupported gpu architecture|invalid value for --gpu-architecture",
        "A compiler or ptxas in the image is older than this GPU.",
        "For Triton, run `imgtool patch` with this GPU in --arch. For nvcc or NVRTC, use CUDA 12.9 or later.",
    ),
    KnownError(
        "unsupported-ptx",
        r"PTX was compiled with an unsupported toolchain|CUDA_ERROR_UNSUPPORTED_PTX_VERSION"
        r"|cudaErrorUnsupportedPtxVersion",
        "A library has only PTX for this GPU, and that PTX is newer than the driver.",
        "Upgrade the driver, or rebuild the library with this GPU in --arch. `imgtool audit --driver` names it.",
    ),
    KnownError(
        "old-assembler",
        r"Unsupported \.version [0-9.]+; current version is",
        "ptxas is older than the PTX that it was given.",
        "Unset any TRITON_PTXAS* environment variable that names an old ptxas, or run `imgtool patch`.",
    ),
    KnownError(
        "driver-mismatch",
        r"\b[Ee]rror:? 80[34]\b|unsupported display driver / cuda driver combination"
        r"|CUDA_ERROR_SYSTEM_DRIVER_MISMATCH|forward compatibility was attempted",
        "The libcuda that was loaded does not suit the node's kernel driver.",
        "Take any cuda-compat folder off LD_LIBRARY_PATH and out of ld.so.conf. After a driver upgrade, reboot.",
    ),
    KnownError(
        "fabric-not-ready",
        r"\b[Ee]rror:? 802\b|system not yet initialized",
        "The node's NVSwitch fabric is not up.",
        "Start nvidia-fabricmanager on the node, in the driver's own version.",
    ),
    KnownError(
        "old-driver",
        r"driver version is insufficient for CUDA runtime|NVIDIA driver on your system is too old",
        "The driver is older than the image's CUDA, or none was passed in.",
        "Upgrade the driver (CUDA 13 needs 580 or later), or use a CUDA 12 build of torch.",
    ),
    KnownError(
        "gpu-busy",
        r"CUDA out of memory|CUDA error: out of memory|busy or unavailable",
        "The GPU is full or taken. The built-in probes need very little of it.",
        "Look for other processes with `nvidia-smi`, and verify on an idle GPU.",
    ),
    KnownError(
        "small-shm",
        r"(creating|attaching to|extend) (shared memory segment )?/dev/shm/nccl",
        "NCCL could not get shared memory.",
        "Give the container a larger /dev/shm, such as with `--shm-size 8g`.",
    ),
)


COMPILE_ERROR = KnownError(
    "compile-error",
    r"\.(c|cc|cpp|cu|cuh|h|hpp)(:\d+(:\d+)?|\(\d+\)): (fatal )?error\b",
    "C++ code that is built at run time does not compile.",
    "Fix the compiler's error. If the code is a package's, use a release that suits this torch, toolkit and g++.",
)
# These say that a build at run time failed for a reason that no GPU would change.
_OF_BUILDS = (
    KnownError(
        "no-toolkit",
        r"MissingCUDAException|CUDA_HOME (does not exist|environment variable is not set)|Could not find nvcc"
        r"|nvcc'?: (not found|No such file)|No such file or directory: '[^']*nvcc'",
        "It compiles at run time, and finds no CUDA toolkit.",
        "Add cuda-toolkit[nvcc,cccl,crt,nvvm,cudart] in torch's own CUDA release, which an image makes its CUDA_HOME. "
        "In a venv, set CUDA_HOME yourself.",
    ),
    KnownError(
        "no-tileiras",
        r"'tileiras' compiler not found",
        "cuTile's compiler is a separate package.",
        "Depend on cuda-tile[tileiras].",
    ),
    KnownError(
        "no-ninja",
        r"Ninja is required|ninja not being installed|No such file or directory: 'ninja'",
        "It builds with ninja, which is not on PATH.",
        "Add ninja to the project's dependencies.",
    ),
    KnownError(
        "no-link-library",
        r"cannot find -l(cudart|cublas|curand|cusparse|cusolver|cufft|nvrtc)",
        "The linker does not find a library of the toolkit. NVIDIA's wheels have no lib64 and no plain .so names.",
        "In CUDA_HOME, link lib64 to lib, and libcudart.so to libcudart.so.N, and likewise for the others. "
        "An image that imgtool builds has those links.",
    ),
    KnownError(
        "no-header",
        r"fatal error: (cu|nv)[\w/.]*: No such file",
        "The toolkit lacks a header.",
        "Add that part of the toolkit, such as cuda-toolkit[curand] for curand.h, or name a whole one in CUDA_HOME.",
    ),
    COMPILE_ERROR,
)


def recognise(text: str) -> KnownError | None:
    return next((known for known in KNOWN if re.search(known.pattern, text)), None)


def of_build(text: str) -> KnownError | None:
    """Give this an error's own text and no whole log, since packages print such words and carry on."""
    return next((known for known in _OF_BUILDS if re.search(known.pattern, text)), None)
