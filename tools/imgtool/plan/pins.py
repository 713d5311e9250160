"""Predicts which ptxas each Triton gets, because a Dockerfile's ENV is written before anything can be measured.

A TRITON_PTXAS variable reaches what a link cannot: a reinstalled Triton, a new venv, `uv run --isolated`. It also
reaches every venv and every fork of Triton, so it is set only where one value suits them all.
"""

import re
from collections.abc import Sequence

from imgprobe.assembler import releases, selection
from imgprobe.assembler.releases import Release
from imgprobe.assembler.selection import Assembler, Mode, Slot
from imgprobe.cuda_libraries import cuda_major
from imgprobe.gpus import Gpu
from imgprobe.system.toolkit import DEFAULT_HOME, SPARE_PATH
from imgtool.locks.packages import Package
from imgtool.plan import toolkits
from imgtool.plan.model import Pairs, PlannedVenv

SPARE = Assembler.predicted(SPARE_PATH, (12, 9, 86))
# Triton's compiler and one ptxas make a wheel of well over this size.
_SMALLEST_FORK = 50 * 2**20
_NOT_FORKS = re.compile(r"(pytorch-)?triton|torch|nvidia-.*|transformer-engine.*")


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
    return selection.choose(
        mode, slot, toolkits.assemblers(venv, home), release.accepts, cuda_major(venv.versions), SPARE
    )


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
