"""The ways to make an image's layers of wheels. cutting.py decides what goes into each."""

from collections.abc import Collection
from typing import Protocol

from imgtool.plan import Layer, Plan


class Maker(Protocol):
    peak_disk: int
    """A build needs this many bytes of disk for each byte of wheels that it downloads."""
    cached_disk: int
    """This many of those stay in the build cache."""

    def made_again(self, plan: Plan, stages_that_ran: Collection[str]) -> list[Layer]:
        """Return the layers that the build did not take from a cache."""


class Stages:
    """Each layer is a stage of the Dockerfile, which any builder can build."""

    # A wheel is held unpacked in its stage, in its layer and in the image, and compressed once more.
    peak_disk, cached_disk = 7, 5

    def made_again(self, plan: Plan, stages_that_ran: Collection[str]) -> list[Layer]:
        return [layer for layer in plan.layers if layer.name in stages_that_ran]
