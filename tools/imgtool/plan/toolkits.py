"""What a lock says of the CUDA toolkit that an image will have."""

from collections.abc import Sequence

from imgprobe import versions
from imgprobe.assembler.selection import Assembler
from imgprobe.errors import BadInput
from imgprobe.system.toolkit import DEFAULT_HOME
from imgtool.plan.model import PlannedVenv

NVCC = "nvidia-cuda-nvcc"
CRT = "nvidia-cuda-crt"
NVVM = "nvidia-nvvm"
RUNTIME = "nvidia-cuda-runtime"
PARTS = (NVCC, CRT, NVVM, RUNTIME, "nvidia-cuda-cccl")
REQUIREMENT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]"


def folder(venv: PlannedVenv) -> str | None:
    """Return the venv's toolkit, if it has a whole one of a single release. Some packages bring in stray parts."""
    if not all(name in venv.versions for name in PARTS):
        return None
    # CCCL is numbered on its own.
    releases = {versions.parse(venv.versions[name])[:2] for name in PARTS[:-1]}
    return f"{venv.site_packages}/nvidia/cu{min(releases)[0]}" if len(releases) == 1 else None


def provider(venvs: Sequence[PlannedVenv], setting: str) -> PlannedVenv | None:
    """Return the venv whose wheels appear as /usr/local/cuda. None leaves that to the base image."""
    found = None if setting == "base" else next(filter(folder, venvs), None)
    if setting == "wheels" and not found:
        raise BadInput(
            'toolkit = "wheels", but no venv has a whole toolkit.',
            f"Add {REQUIREMENT} to the project's dependencies, and run `uv lock`.",
        )
    return found


def assemblers(venv: PlannedVenv, home: PlannedVenv | None) -> list[Assembler]:
    """Return each toolkit's ptxas that a patch will find for the venv, in the order in which it looks."""
    found = [(f"{DEFAULT_HOME}/bin/ptxas", home.versions[NVCC])] if home else []
    if version := venv.versions.get(NVCC):
        found.append((f"{venv.site_packages}/nvidia/cu{versions.parse(version)[0]}/bin/ptxas", version))
    if version := venv.versions.get(f"{NVCC}-cu12"):
        found.append((f"{venv.site_packages}/nvidia/cuda_nvcc/bin/ptxas", version))
    return [Assembler.predicted(path, versions.parse(version)) for path, version in found]
