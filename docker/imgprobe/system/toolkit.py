"""Where a venv's CUDA toolkit may be."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from imgprobe.system.venvs import Venv

DEFAULT_HOME = "/usr/local/cuda"
# Where an image keeps the assembler that imgtool brought, if it had none that suited.
SPARE_PATH = "/opt/imgtool/cuda-12.9/bin/ptxas"


def homes() -> list[Path]:
    return [Path(home) for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), DEFAULT_HOME) if home]


def programs(name: str, venv: Venv) -> list[Path]:
    """Every copy of a toolkit's program: CUDA_HOME's, the venv's wheels', the one on PATH, the default toolkit's."""
    *named, default = (home / "bin" / name for home in homes())
    on_path = shutil.which(name)
    found: dict[str, Path] = {}
    for path in (*named, *venv.nvidia_files(f"*/bin/{name}"), *([Path(on_path)] if on_path else []), default):
        if os.path.isfile(path):
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())
