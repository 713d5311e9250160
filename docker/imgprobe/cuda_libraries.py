"""The CUDA libraries that consist of several files, all of which must come from one release.

docker/runtime/link_cuda.py runs alone in a build step and cannot import this module. It has a copy of `FAMILY`, and
a test checks that the two are equal.
"""

from __future__ import annotations

import re
from typing import NamedTuple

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
