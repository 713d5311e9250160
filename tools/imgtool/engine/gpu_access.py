"""Which of this machine's GPUs a container should get.

Docker's daemon numbers all of the node's GPUs, while a job that a scheduler has confined numbers its own from 0. So a
number is turned into a UUID here, by an nvidia-smi that runs inside the job.
"""

import contextlib
import itertools
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from imgprobe.errors import MachineLacks
from imgtool import process

_GPU_ID = re.compile(r"\d+|(?:GPU|MIG)-\S+")
_LISTED = re.compile(r"^\s*(?:GPU (\d+):|MIG ).*\(UUID: (\S+)\)", re.MULTILINE)
# The second is WSL's driver.
_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_SECONDS = 60


@dataclass(frozen=True)
class _Gpu:
    number: int
    uuid: str
    instances: list[str] = field(default_factory=list)
    """These are the UUIDs of its MIG instances."""

    @property
    def devices(self) -> list[str]:
        return self.instances or [self.uuid]


def machine_has_driver() -> bool:
    """The devices may not exist until something has used the driver."""
    return any(map(os.path.exists, _DRIVER_FILES)) or bool(_listed())


def visible() -> list[str] | None:
    """Return the GPUs that this process may use, in CUDA's order, or None if they are all of the machine's."""
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable is None:
        return _allocated() if _in_slurm_job() else None
    # As in CUDA, the list ends at the first entry that names no GPU, such as -1.
    names = list(itertools.takewhile(_GPU_ID.fullmatch, map(str.strip, variable.split(","))))
    return _uuids(names, "CUDA_VISIBLE_DEVICES") if names else []


def _in_slurm_job() -> bool:
    """A login to a node joins the job's cgroup, and gets none of its variables."""
    with contextlib.suppress(OSError):
        if re.search(r"slurm.*/job_\d+", _OWN_CGROUPS.read_text()):
            return True
    return "SLURM_JOB_ID" in os.environ


def _allocated() -> list[str]:
    for variable in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        if names := _GPU_ID.findall(os.environ.get(variable, "").replace(",", " ")):
            return _uuids(names, variable)
    # A job that was given no GPU has none, unless it has the whole node.
    cpus = os.environ.get("SLURM_CPUS_ON_NODE")
    has_listed = "SLURM_JOB_ID" not in os.environ or "SLURM_GPUS_ON_NODE" in os.environ or cpus == str(os.cpu_count())
    return [device for gpu in _listed() for device in gpu.devices] if has_listed else []


def _uuids(names: list[str], variable: str) -> list[str]:
    gpus = _listed()
    if not gpus:
        if not machine_has_driver():
            return []
        if _in_slurm_job() and any(name.isdigit() for name in names):
            raise MachineLacks(
                "`nvidia-smi -L` lists no GPU, so it is not known which of the node's GPUs are this Slurm job's.",
                "Put a working nvidia-smi on PATH, or set CUDA_VISIBLE_DEVICES to the GPUs' UUIDs.",
            )
        return names
    devices = [device for gpu in gpus for device in gpu.devices]
    if variable != "CUDA_VISIBLE_DEVICES" and len(devices) == len(names):
        # Slurm's own variables have the node's numbers, and the job is confined to just those GPUs.
        return devices
    found = [_uuid(name, gpus) for name in names]
    if all(found):
        return found
    if _in_slurm_job() and len(devices) == len(names):
        return devices
    if not found[0]:
        raise MachineLacks(
            f"{variable} names GPU {names[0]}, which `nvidia-smi -L` does not list.", f"Correct {variable}."
        )
    return list(itertools.takewhile(bool, found))


def _uuid(name: str, gpus: list[_Gpu]) -> str:
    """Return nothing for a number that no GPU has. CUDA takes the start of a UUID, and Docker does not."""
    if name.isdigit():
        return next((gpu.devices[0] for gpu in gpus if gpu.number == int(name)), "")
    whole = [uuid for gpu in gpus for uuid in (gpu.uuid, *gpu.instances) if uuid.startswith(name)]
    return whole[0] if len(whole) == 1 else name


def _listed() -> list[_Gpu]:
    # It fails if one GPU has fallen off the bus, and still lists the others.
    listing = ""
    with contextlib.suppress(MachineLacks, subprocess.TimeoutExpired):
        listing = process.run("nvidia-smi", "-L", timeout=_SECONDS).stdout
    gpus: list[_Gpu] = []
    for number, uuid in _LISTED.findall(listing):
        if number:
            gpus.append(_Gpu(int(number), uuid))
        elif gpus:
            gpus[-1].instances.append(uuid)
    return gpus
