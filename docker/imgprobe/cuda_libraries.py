"""Which CUDA a venv uses, and which CUDA libraries consist of several files that must come from one release.

docker/runtime/link_cuda.py runs alone in a build step and cannot import this module. It has a copy of `FAMILY`, and
a test checks that the two are equal.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from imgprobe import versions

FAMILY = re.compile(r"lib(cudnn|cublas|nccl|nvshmem)(?:Lt|_(?!ep)[a-z_]+)?\.so\.([0-9]+)")


class LibraryFamily(NamedTuple):
    name: str
    major: str


def family_of(file_name: str) -> LibraryFamily | None:
    """Returns the family of a file such as libcudnn_ops.so.9 or libcudnn_ops.so.9.10.2."""
    match = FAMILY.match(file_name)
    return LibraryFamily(match[1], match[2]) if match else None


def family_of_soname(file_name: str) -> LibraryFamily | None:
    """Like `family_of`, but only for the name that the loader asks for, which ends with the major version."""
    return family_of(file_name) if FAMILY.fullmatch(file_name) else None


def cuda_major(packages: Mapping[str, str]) -> int | None:
    """Returns the CUDA major version of a venv, given its packages' versions. torch's `+cu` tag takes precedence."""
    _, tagged, digits = packages.get("torch", "").partition("+cu")
    if tagged and digits[:2].isdigit():
        return int(digits[:2])
    if "nvidia-cuda-runtime-cu12" in packages:
        return 12
    return next(iter(versions.parse(packages.get("nvidia-cuda-runtime", ""))), None)
