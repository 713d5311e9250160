"""An image's layers of wheels: how a lock is cut into them, and how they are made, here as stages or in packed.py."""

import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from imgtool.config.platforms import Platform
from imgtool.engine import compatibility
from imgtool.engine.bakefile import BakeTarget, Caches
from imgtool.locks import Package
from imgtool.plan import LARGE, Layer, Plan, PlannedVenv, WheelSet, size, stage_name, toolkits

if TYPE_CHECKING:
    from imgtool.engine.daemon import Daemon
    from imgtool.registry import Registry
SMALL = 2 * 2**20
BUCKETS = 8
SMALL_BUCKETS = 4
CUDA_BUCKETS = 2
# Overlay file systems stop at about 125 layers, and the base and the other stages need some.
MOST_LARGE_LAYERS = 32
# NVIDIA's framework images have about 67 layers of their own, under any mirror's name.
_DEEP_BASE = re.compile(r"(.*/)?nvidia/(pytorch|nemo[\w-]*|jax|vllm|sglang|tritonserver|tensorrt[\w/-]*)[:@]")
_MOST_ON_A_DEEP_BASE = 12
# What linking the toolkit and measuring Triton read, besides Triton's own requirements.
_OF_CUDA = re.compile(r"nvidia-.*|cuda-toolkit|torch")


@dataclass(frozen=True, eq=False)
class Order:
    """One image to make."""

    plan: Plan
    target: BakeTarget
    builder_platform: Platform
    base_ids: Callable[[], Sequence[str | None]]
    caches: Caches
    cache_key: str
    registry: "Registry"
    """The caches in registries are reached with this."""

    @property
    def name(self) -> str:
        return self.target.name


class Baked(NamedTuple):
    metadata: Mapping[str, Any]
    """This is what buildx says of the image."""
    stages_that_ran: Collection[str]

    @property
    def image_ids(self) -> list[str]:
        """The image has one of these ids."""
        return compatibility.possible_image_ids(self.metadata)


class StepFailed(Exception):
    pass


class Workshop(Protocol):
    """It runs a maker's work, with one log, and gives a finding to each image that fails."""

    def bake(self, targets: Sequence[BakeTarget]) -> dict[str, Baked]:
        """Leave out each target of an image that fails."""

    def step(self, stage: str, title: str) -> AbstractContextManager[Callable[[str], None]]:
        """Show work that is done outside BuildKit, in any thread, and yield what takes its lines.

        A StepFailed in the block becomes an error that `fail` takes.
        """

    def waiting(self) -> AbstractContextManager[None]:
        """Show the progress of those steps."""

    def fail(self, image: str, error: StepFailed) -> None: ...

    def warn_of_cache(self, image: str, cause: str) -> None: ...


class Maker(Protocol):
    @property
    def peak_disk(self) -> float:
        """A build needs this many bytes of disk for each byte of wheels that it downloads."""

    def spared_disk(self, daemon: "Daemon", begun: int) -> float:
        """Return how much of that is there already, if earlier builds set out to install `begun` bytes of them."""

    def make(self, orders: Sequence[Order], workshop: Workshop) -> dict[str, Baked]:
        """Each layer that was made again counts as a stage that ran."""


@dataclass(frozen=True)
class Stages:
    """Each layer is a stage of the Dockerfile, which any builder can build."""

    # A wheel is held unpacked in its stage, in its layer and in the image, and compressed once more.
    peak_disk = 7

    def spared_disk(self, daemon: "Daemon", begun: int) -> float:
        return min(5 * begun, sum(daemon.own_build_cache().values()))

    def make(self, orders: Sequence[Order], workshop: Workshop) -> dict[str, Baked]:
        return workshop.bake([each.target for each in orders])


def with_options(target: BakeTarget, **options: Any) -> BakeTarget:
    return replace(target, options=replace(target.options, **options))


def cut(venvs: Sequence[PlannedVenv], base: str = "") -> tuple[Layer, ...]:
    """Return a layer for each large wheel, and buckets for the rest. No package's bucket depends on another's."""
    sizes = {(p.name, p.version): size(p) for venv in venvs for p in venv.packages if p.wheels}
    by_size = sorted((key for key in sizes if sizes[key] >= LARGE), key=lambda key: (-sizes[key], key))
    large = set(by_size[: _MOST_ON_A_DEEP_BASE if _DEEP_BASE.match(base) else MOST_LARGE_LAYERS])

    # Compiles need these. As the lowest layers, they are unpacked once for the compiles and for the image.
    of_torch = {each.name for venv in venvs for each in venv.with_requirements(["torch"])}
    of_toolkit = {each.name for venv in venvs for each in venv.with_requirements(toolkits.PARTS)}

    contents: dict[tuple[int, int, str], dict[int, list[Package]]] = {}
    for index, venv in enumerate(venvs):
        of_triton = {each.name for each in venv.with_requirements(["triton", "pytorch-triton"])}
        for package in (each for each in venv.packages if each.wheels):
            number = zlib.crc32(package.name.encode())
            if (package.name, package.version) in large:
                # NVIDIA's libraries change less often than what is built on them.
                rank = 0 if package.name in of_torch else 1 if package.name in of_toolkit else 2
                key = (rank, 0 if package.name.startswith("nvidia-") else 1, f"wheel-{package.name}-{package.version}")
            elif package.name in of_triton or _OF_CUDA.fullmatch(package.name):
                key = (3, 0, f"bucket-cuda-{number % CUDA_BUCKETS}")
            elif sizes[package.name, package.version] >= SMALL:
                key = (4, 0, f"bucket-{number % BUCKETS}")
            else:
                # Most changes are to these, and then there is little to push, or to unpack above them.
                key = (5, 0, f"bucket-small-{number % SMALL_BUCKETS}")
            contents.setdefault(key, {}).setdefault(index, []).append(package)
    layers = []
    for (rank, _, name), by_venv in sorted(contents.items()):
        parts = tuple(WheelSet(venvs[index], tuple(packages)) for index, packages in by_venv.items())
        layers.append(Layer(stage_name(name), parts, large=rank < 3, unread=rank > 3))
    return tuple(layers)
