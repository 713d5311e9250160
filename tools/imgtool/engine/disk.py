"""Refuses a build that would not fit on Docker's disk, before it has spent any time."""

from collections.abc import Iterable, Sequence

from imgprobe.errors import MachineLacks
from imgtool.engine.daemon import Daemon
from imgtool.image import labels
from imgtool.plan import layers
from imgtool.plan.model import Plan

_GB = 10**9
# A wheel is held unpacked in its stage, in its layer and in the image, and compressed once more.
_PER_DOWNLOADED_BYTE = 7
# A file of the project is held in the context, in its layer and in the image, and compressed once more.
_PER_PROJECT_BYTE = 4
# A base is held as it was downloaded, and unpacked to about twice that.
_PER_BASE_BYTE = 3
_SYSTEM = 2 * _GB


def needed_bytes(plans: Iterable[Plan]) -> int:
    unique = {package for plan in plans for venv in plan.venvs for package in venv.packages}
    return _SYSTEM + _PER_DOWNLOADED_BYTE * sum(map(layers.size, unique))


def built_before(daemon: Daemon, plan: Plan) -> bool:
    return daemon.has_image_with([labels.SCHEMA, f"{labels.TITLE}={plan.name}"])


def check(
    daemon: Daemon, plans: Sequence[Plan], least_gb: float | None, project_bytes: int = 0, base_bytes: int = 0
) -> None:
    """`base_bytes` is the download of the base images that Docker does not have yet."""
    if not (known := daemon.free_space()):
        return
    folder, free = known
    if least_gb is None:
        besides = _PER_PROJECT_BYTE * project_bytes + _PER_BASE_BYTE * base_bytes
        needed = besides + needed_bytes(plans)
        # An earlier image of a project probably shares most of its layers with this one. Asking takes a while.
        if needed > free:
            needed = besides + needed_bytes(plan for plan in plans if not built_before(daemon, plan))
        least_gb = needed / _GB
    if free < least_gb * _GB:
        raise MachineLacks(
            f"The build needs about {least_gb:.0f} GB in {folder}, and {free / _GB:.1f} GB is free.",
            "Free disk space with `imgtool prune` or `docker buildx prune`, or set another limit with --min-free-gb.",
        )
