"""Refuses a build that the engine's disk cannot hold, before it has spent any time."""

import contextlib
import shutil
import socket
from collections.abc import Iterable, Sequence

import docker

from imgprobe.errors import MachineLacks
from imgtool.image import labels
from imgtool.plan import layers
from imgtool.plan.model import Plan

_GB = 10**9
# A wheel is held unpacked in its stage, in its layer and in the image, and compressed once more.
_PER_DOWNLOADED_BYTE = 7
_SYSTEM = 2 * _GB


def needed_bytes(plans: Iterable[Plan]) -> int:
    unique = {package for plan in plans for venv in plan.venvs for package in venv.packages}
    return _SYSTEM + _PER_DOWNLOADED_BYTE * sum(map(layers.size, unique))


def room(api: docker.APIClient) -> tuple[str, int] | None:
    """The engine's folder and its free bytes. None where that is on another machine, or in a virtual one."""
    info = api.info()
    with contextlib.suppress(OSError):
        if info.get("Name") == socket.gethostname():
            return info["DockerRootDir"], shutil.disk_usage(info["DockerRootDir"]).free
    return None


def _built_before(api: docker.APIClient, plan: Plan) -> bool:
    return bool(api.images(all=True, filters={"label": [labels.SCHEMA, f"{labels.TITLE}={plan.name}"]}, quiet=True))


def check(api: docker.APIClient, plans: Sequence[Plan], least_gb: float | None) -> None:
    if not (known := room(api)):
        return
    folder, free = known
    if least_gb is None:
        needed = needed_bytes(plans)
        # An earlier image of a project probably shares most of its layers with this one. Asking takes a while.
        if needed > free:
            needed = needed_bytes(plan for plan in plans if not _built_before(api, plan))
        least_gb = needed / _GB
    if free < least_gb * _GB:
        raise MachineLacks(
            f"The build needs about {least_gb:.0f} GB in {folder}, and {free / _GB:.1f} GB is free.",
            "Free some, with `imgtool prune` or `docker buildx prune`, or set another limit with --min-free-gb.",
        )
