"""Questions that nvcc answers about itself and its toolkit."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from imgprobe import versions
from imgprobe.harness.steps import StepFailed
from imgprobe.system.venvs import Venv


def run(*command: str | Path) -> str:
    """Runs a compiler, and raises its log if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise StepFailed(done.stdout.strip() or f"{command[0]} ended with status {done.returncode}")
    return done.stdout


def version(nvcc: Path) -> str:
    return "".join(re.findall(r", V([0-9.]+)", run(nvcc, "--version")))


def missing_headers(nvcc: Path, headers: Iterable[str], scratch: Path) -> set[str]:
    source = "".join(f'#if !__has_include(<{header}>)\nmissing "{header}"\n#endif\n' for header in headers)
    return set(re.findall(r'^missing "(.*)"', _preprocess(nvcc, source, scratch), re.MULTILINE))


def mismatch_remedy(nvcc: Path, log: str, venv: Venv, scratch: Path) -> str | None:
    """What to do if the log shows that nvcc and another part of its toolkit come from different releases."""
    if "toolkit headers are incompatible" in log:
        said = _preprocess(nvcc, "#include <cuda.h>\nrelease CUDA_VERSION\n", scratch)
        number = int(re.findall(r"^release\s+(?:#.*\s+)*([0-9]+)", said, re.MULTILINE)[-1])
        release = f"{number // 1000}.{number % 1000 // 10}"
        cause = f"nvcc is {version(nvcc)}, but its headers are CUDA {release}'s. Align nvcc with its headers"
    elif "Unsupported .version" in log and "nvidia-nvvm" in venv.packages:
        runtime = venv.packages.get("nvidia-cuda-runtime") or version(nvcc)
        release = versions.show(versions.parse(runtime)[:2])
        cause = f"nvcc is {version(nvcc)}, but nvidia-nvvm is {venv.packages['nvidia-nvvm']}. Align them"
    else:
        return None
    if not nvcc.resolve().is_relative_to(Path(venv.root).resolve()) and not nvcc.is_relative_to(venv.root):
        return f"{cause}: name one whole toolkit in CUDA_HOME, and take other toolkits off CPATH."
    return f"{cause}: uv add 'cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={release}.*'"


def _preprocess(nvcc: Path, source: str, scratch: Path) -> str:
    file = scratch / "question.cpp"
    file.write_text(source)
    return run(nvcc, "-E", file)
