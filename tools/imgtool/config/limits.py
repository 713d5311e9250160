"""The most that imgtool takes of each thing. All are above real use, and docs/limits.md states them."""

from dataclasses import dataclass

from imgprobe.errors import BadInput


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    next_step: str


PACKAGES = Limit(5_000, "packages", "Split the project, or remove the extras and groups that no image needs.")
VENVS = Limit(64, "venvs", "Name only the venvs that this image needs, as [venvs.NAME] tables.")
CELLS = Limit(256, "cells", "Cells count before `matrix.exclude` is applied. Use shorter axes, or `matrix.include`.")
_FEWER_STEPS = "Each step, `setup` script and path in `keep` is a layer. Join some in one script"
STEPS = Limit(110, "steps", f"{_FEWER_STEPS}.")
LAYERS = Limit(125, "layers", f"Docker runs no deeper image. {_FEWER_STEPS}, or use a base with fewer layers.")
TEXT_MEGABYTES = Limit(64, "MB", "Check that it is the right file.")
TOML_DEPTH = 100


def require(limit: Limit, count: int, where: str) -> None:
    if count > limit.most:
        raise BadInput(f"{where}: {count:,} {limit.unit} is more than the limit of {limit.most:,}.", limit.next_step)
