"""Talks to Docker or Podman: an `ImageBuilder` builds images, and `Daemon` does everything else."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from imgtool.engine import client

if TYPE_CHECKING:
    from imgtool.config.platforms import Platform
    from imgtool.engine.bakefile import BakeTarget
    from imgtool.engine.buildlog import Progress
    from imgtool.engine.buildx import Builder


class ImageBuilder(Protocol):
    def default_builder(self, machine: str) -> "Builder": ...

    def find_builder(self, name: str, default: "Builder") -> "Builder": ...

    def require_emulation(self, builder: "Builder", platform: "Platform", base: str) -> None: ...

    def bake(
        self, builder: "Builder", targets: Sequence["BakeTarget"], progress: "Progress", on_line: Callable[[str], None]
    ) -> dict[str, dict[str, Any]]:
        """Build the targets, and return each image's ids under buildx's keys. The lines are buildx's plain progress."""


def image_builder() -> ImageBuilder:
    from imgtool.engine import buildx, podman_build

    return podman_build.PodmanBuild() if client.current().program == "podman" else buildx.Buildx()
