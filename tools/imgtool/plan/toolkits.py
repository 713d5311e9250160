"""Predicts from a lock the CUDA toolkit that an image will have, and the ptxas that each Triton gets.

A Dockerfile's ENV is written before anything can be measured. A TRITON_PTXAS variable reaches what a link cannot: a
reinstalled Triton, a new venv, `uv run --isolated`. It also reaches every venv and every fork of Triton, so it is set
only where one value suits them all.
"""

import re
from collections.abc import Sequence

from imgprobe import versions
from imgprobe.assembler import releases, selection
from imgprobe.assembler.releases import Release
from imgprobe.assembler.selection import Assembler, Mode, Slot
from imgprobe.cuda_libraries import cuda_major
from imgprobe.errors import BadInput
from imgprobe.gpus import Gpu
from imgprobe.system.toolkit import DEFAULT_HOME, SPARE_PATH
from imgtool.locks import Package
from imgtool.plan import Pairs, PlannedVenv

NVCC = "nvidia-cuda-nvcc"
CRT = "nvidia-cuda-crt"
NVVM = "nvidia-nvvm"
RUNTIME = "nvidia-cuda-runtime"
PARTS = (NVCC, CRT, NVVM, RUNTIME, "nvidia-cuda-cccl")
REQUIREMENT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]"

SPARE = Assembler.predicted(SPARE_PATH, (12, 9, 86))
# Triton's compiler and one ptxas make a wheel of well over this size.
_SMALLEST_FORK = 50 * 2**20
_NOT_FORKS = re.compile(r"(pytorch-)?triton|torch|nvidia-.*|transformer-engine.*")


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


def may_be_fork(package: Package) -> bool:
    """A lock does not list a wheel's files, so this errs towards yes. The patch then finds forks by their layout."""
    if _NOT_FORKS.fullmatch(package.name):
        return False
    return "triton" in package.name or any((wheel.size or 0) >= _SMALLEST_FORK for wheel in package.wheels)


def predict(
    venv: PlannedVenv, release: Release, name: str, gpus: Sequence[Gpu], home: PlannedVenv | None, mode: Mode
) -> Assembler | None:
    """Return the ptxas that this Triton will use as `name`, leaving out any toolkit that the base image may have."""
    targets = tuple(gpu for gpu in gpus if release.slot(gpu) == name)
    slot = Slot(targets, release.bundled[name], Assembler.predicted(_entry(venv, name), release.bundled[name]))
    return selection.choose(mode, slot, assemblers(venv, home), release.accepts, cuda_major(venv.versions), SPARE)


def may_need_spare(venv: PlannedVenv, gpus: Sequence[Gpu], home: PlannedVenv | None, mode: Mode) -> bool:
    if mode == "auto" and not home and any(map(may_be_fork, venv.packages)):
        return True
    if not venv.triton:
        return mode == "auto" and venv.system_site_packages
    release = releases.lookup(venv.triton)
    return release is not None and any(predict(venv, release, n, gpus, home, mode) == SPARE for n in release.bundled)


def for_triton(venvs: Sequence[PlannedVenv], gpus: Sequence[Gpu], home: PlannedVenv | None, mode: Mode) -> Pairs:
    # A fork obeys the same variables, and only measuring it shows whether a value would be a downgrade.
    if mode != "toolkit" and any(may_be_fork(package) for venv in venvs for package in venv.packages):
        return ()
    pins = []
    for name, variable in releases.VARIABLES.items():
        if len(values := set(filter(None, (_wanted(venv, name, gpus, home, mode) for venv in venvs)))) == 1:
            pins.append((variable, values.pop()))
    return tuple(pins)


def _entry(venv: PlannedVenv, name: str) -> str:
    return f"{venv.site_packages}/triton/backends/nvidia/bin/{name}"


def _wanted(venv: PlannedVenv, name: str, gpus: Sequence[Gpu], home: PlannedVenv | None, mode: Mode) -> str | None:
    """Return the ptxas path that the venv needs, or None if it has no ptxas of that name and so any path will do."""
    release = releases.lookup(venv.triton or "")
    if not venv.triton or (release and name not in release.bundled):
        return None
    if mode == "toolkit":
        return f"{DEFAULT_HOME}/bin/ptxas"
    choice = predict(venv, release, name, gpus, home, mode) if release and home else None
    # The patch makes a venv's own entry right whatever it measures, so that is the answer where a guess could miss.
    return choice.path if choice else _entry(venv, name)
