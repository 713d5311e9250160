"""Refuses a build that would not fit on Docker's disk, before it has spent any time."""

from collections.abc import Collection, Iterable, Sequence

from imgprobe.errors import MachineLacks
from imgtool.engine.daemon import Daemon
from imgtool.locks.packages import Package
from imgtool.plan import labels
from imgtool.plan.model import Plan, size

_GB = 10**9
# A wheel is held unpacked in its stage, in its layer and in the image, and compressed once more.
_PER_DOWNLOADED_BYTE = 7
# The build cache keeps all of that but the image's copy.
_CACHED_PER_DOWNLOADED_BYTE = 5
# A file of the project is held in the context, in its layer and in the image, and compressed once more.
_PER_PROJECT_BYTE = 4
# A base is held as it was downloaded, and unpacked to about twice that.
_PER_BASE_BYTE = 3
_SYSTEM = 2 * _GB


def _packages(plans: Iterable[Plan]) -> set[Package]:
    return {package for plan in plans for venv in plan.venvs for package in venv.packages}


def wheel_names(plans: Iterable[Plan]) -> set[str]:
    return {package.wheels[0].name for package in _packages(plans) if package.wheels}


def needed_bytes(plans: Iterable[Plan]) -> int:
    return _SYSTEM + _PER_DOWNLOADED_BYTE * sum(map(size, _packages(plans)))


def _cached_bytes(daemon: Daemon, plans: Iterable[Plan], attempted: Collection[str]) -> int:
    """The cache does not say whose wheels it has, so only those that this project began to install count."""
    known = [package for package in _packages(plans) if package.wheels and package.wheels[0].name in attempted]
    most = _CACHED_PER_DOWNLOADED_BYTE * sum(map(size, known))
    return most and min(most, sum(daemon.own_build_cache().values()))


def built_before(daemon: Daemon, plan: Plan) -> bool:
    return daemon.has_image_with([labels.SCHEMA, f"{labels.TITLE}={plan.name}"])


def check(
    daemon: Daemon,
    plans: Sequence[Plan],
    least_gb: float | None,
    project_bytes: int = 0,
    base_bytes: int = 0,
    attempted: Collection[str] = (),
) -> None:
    """`base_bytes` is the download of the base images that Docker does not have yet.

    `attempted` has the names of the wheels that earlier builds of the project set out to install.
    """
    if not (known := daemon.free_space()):
        return
    folder, free = known
    is_warm = bool(wheel_names(plans).intersection(attempted))
    if least_gb is None:
        besides = _PER_PROJECT_BYTE * project_bytes + _PER_BASE_BYTE * base_bytes
        needed = besides + needed_bytes(plans)
        # An earlier image of a project probably shares most of its layers with this one. Asking takes a while.
        if needed > free:
            imageless = [plan for plan in plans if not built_before(daemon, plan)]
            needed = besides + needed_bytes(imageless) - _cached_bytes(daemon, imageless, attempted)
        least_gb = needed / _GB
    if free < least_gb * _GB:
        prune = "`imgtool prune` or `docker buildx prune`"
        if is_warm:
            prune = "`imgtool prune --keep-cache`, which spares the cache that this build reuses"
        raise MachineLacks(
            f"The build needs about {least_gb:.0f} GB in {folder}, and {free / _GB:.1f} GB is free.",
            f"Free disk space with {prune}, or set another limit with --min-free-gb.",
        )
