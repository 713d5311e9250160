"""Refuses a build that the engine's disk cannot hold, before it has spent any time."""

import shutil
import socket

import docker

from imgprobe.errors import MachineLacks
from imgtool.plan import labels, layers
from imgtool.plan.model import Plan

_GB = 10**9
# A wheel is held unpacked in its stage, in its layer and in the image, and compressed once more.
_PER_DOWNLOADED_BYTE = 7
_SYSTEM = 2 * _GB


def needed_bytes(plan: Plan, built_before: bool) -> int:
    unique = {package for venv in plan.venvs for package in venv.packages}
    return _SYSTEM + (0 if built_before else _PER_DOWNLOADED_BYTE * sum(map(layers.size, unique)))


def check(api: docker.APIClient, plan: Plan, least_gb: float | None) -> None:
    """Does nothing where the engine's disk is on another machine, or in a virtual one."""
    info = api.info()
    folder = info["DockerRootDir"]
    if info.get("Name") != socket.gethostname():
        return
    try:
        free = shutil.disk_usage(folder).free
    except OSError:
        return
    if least_gb is None:
        # An earlier image of this project probably shares most of its layers with this one.
        earlier = api.images(all=True, filters={"label": [labels.SCHEMA, f"{labels.TITLE}={plan.name}"]}, quiet=True)
        least_gb = needed_bytes(plan, bool(earlier)) / _GB
    if free < least_gb * _GB:
        raise MachineLacks(
            f"The build needs about {least_gb:.0f} GB in {folder}, and {free / _GB:.1f} GB is free.",
            "Free some, with `docker buildx prune` or `docker image prune`, or set another limit with --min-free-gb.",
        )
