"""What is wrong with the assembler that a Triton ends up with, in the words that `patch` and `verify` share."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass

from imgprobe.assembler import installations, ptxas, releases
from imgprobe.assembler.installations import Installation
from imgprobe.assembler.selection import Assembler, Mode, Slot
from imgprobe.findings import Status
from imgprobe.gpus import Gpu
from imgprobe.system.venvs import Venv
from imgprobe.versions import Version, show

REINSTALL = "Reinstall Triton: uv pip install --reinstall-package triton --no-cache triton==VERSION."


@dataclass(frozen=True)
class Problem:
    status: Status
    message: str
    remedy: str


def reinstall(triton: Installation) -> str:
    if triton.is_upstream:
        return REINSTALL
    name = triton.distribution
    return (
        f"Reinstall {name}: uv pip install --reinstall-package {name} --no-cache {name}=={triton.version or 'VERSION'}."
    )


def judge(
    venv: Venv, gpu: Gpu | None, assembler: Assembler, came_with: Version, triton: Installation | None = None
) -> Problem | None:
    if gpu and gpu not in assembler.knows:
        remedy = _get_one(venv, triton or installations.default(venv), gpu)
        return Problem("fail", f"{show(assembler.version)} does not know {gpu.sm}.", remedy)
    if assembler.version < came_with:
        return Problem(
            "warn",
            f"That is a downgrade from {show(came_with)}: it compiles, but lacks the fixes of the newer ptxas.",
            "Use the ptxas mode `auto`, and unset any TRITON_PTXAS* environment variable that names the older one. "
            f"An image can do that by setting it to {releases.PER_VENV}, under [env] in the config.",
        )
    return None


def refused(assembler: Assembler) -> Problem:
    return Problem(
        "fail",
        f"This Triton refuses a ptxas as new as {show(assembler.version)}.",
        "Give it the ptxas of CUDA 12.9 (the wheel nvidia-cuda-nvcc-cu12 has it), or use Triton 3.5.1 or later.",
    )


def known_abort(triton: str, gpu: Gpu) -> Problem | None:
    remedy = releases.upgrade_needed(triton, gpu)
    return Problem("warn", f"This release aborts on tensor-core code for {gpu.sm}.", remedy) if remedy else None


def nothing_to_give(mode: Mode, slot: Slot, remedy: str = REINSTALL) -> Problem:
    if mode == "toolkit":
        return Problem(
            "fail",
            "Triton was therefore not linked to the toolkit's ptxas.",
            "Name another ptxas with --ptxas, or use --ptxas-mode auto.",
        )
    since = f" of version {show(slot.came_with)} or later" if slot.came_with and mode == "auto" else ""
    return Problem("fail", f"The bundled file is gone, and there is nothing{since} to put in its place.", remedy)


def overridden(slot_name: str, assembler: Assembler) -> Problem | None:
    """Reports an environment variable that makes Triton use another ptxas, or that Triton silently ignores."""
    variable = releases.VARIABLES.get(slot_name, "")
    value = os.environ.get(variable)
    if value in (None, releases.PER_VENV):
        return None
    pinned = ptxas.measure(value) if value else None
    if pinned and pinned.version == assembler.version:
        return None
    effect = f"overrides that with {show(pinned.version)}" if pinned else "names no working ptxas"
    return Problem(
        "warn",
        f"{variable}={value} {effect}.",
        f"Unset {variable}. An image can do that by setting it to {releases.PER_VENV}.",
    )


def _get_one(venv: Venv, triton: Installation, gpu: Gpu) -> str:
    release = triton.release
    upper = "" if not release or release.accepts_cuda13 else ", but before 13"
    wheel = "nvidia-cuda-nvcc-cu12 has 12.9's" if gpu.first_cuda < (13,) else "nvidia-cuda-nvcc has it"
    if upper and gpu.first_cuda >= (13,):
        return f"Use a later Triton. This one refuses the ptxas of CUDA 13, and no earlier one knows {gpu.sm}."
    return triton.upgrade_needed(gpu) or (
        f"Run `imgtool patch --venv {shlex.quote(venv.root)} --arch {gpu.arch} --ptxas FILE` with the ptxas of "
        f"CUDA {show(gpu.first_cuda)} or later{upper} (the wheel {wheel}), "
        "and unset any TRITON_PTXAS* environment variable that names an older one."
    )
