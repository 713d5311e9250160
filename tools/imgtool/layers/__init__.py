"""The ways to make an image's layers of wheels: as stages here, and packed in packed.py. cutting.py fills them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from imgtool.config.platforms import Platform
from imgtool.engine import compatibility
from imgtool.engine.bakefile import BakeTarget, Caches
from imgtool.plan import Plan

if TYPE_CHECKING:
    from imgtool.engine.daemon import Daemon
    from imgtool.registry import Registry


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
