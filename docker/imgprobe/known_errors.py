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


def recognise(text: str) -> KnownError | None:
    return next((known for known in KNOWN if re.search(known.pattern, text)), None)
