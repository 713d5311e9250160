"""Gives each image a builder and an engine, and refuses what they cannot do before any work starts."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from imgprobe.errors import MachineLacks
from imgtool.cli.cells import Cell
from imgtool.config.platforms import Platform
from imgtool.engine.builders import Builder
from imgtool.engine.buildx import Buildx
from imgtool.engine.daemon import Daemon, connect


@dataclass(frozen=True, eq=False)
class Place:
    builder: Builder
    daemon: Daemon
    """The engine that its images are verified in: the builder's, if it has one, and else the current one."""

    @property
    def keeps_manifests(self) -> bool:
        """Compression, attestations and exported caches all need that."""
        return not self.builder.in_engine or self.daemon.keeps_compressed_layers()


def places(
    daemon: Daemon,
    machine: str,
    cells: Iterable[Cell],
    names: Mapping[Platform | None, str],
    stack: contextlib.ExitStack,
) -> dict[Platform, Place]:
    own = Buildx().default_builder(machine)
    by_name: dict[str, Place] = {}
    chosen = {}
    for platform, base in dict.fromkeys((x, cell.project.config.base) for cell in cells for x in cell.platforms):
        name = names.get(platform) or names.get(None) or own.name
        if name not in by_name:
            builder = Buildx().find_builder(name, own)
            by_name[name] = Place(builder, stack.enter_context(connect(name)) if builder.context else daemon)
        chosen[platform] = by_name[name]
        if platform not in by_name[name].builder.native:
            Buildx().require_emulation(by_name[name].builder, platform, base)
    return chosen


def require_cache_export(chosen: Iterable[Place]) -> None:
    for place in (each for each in chosen if not each.keeps_manifests):
        raise MachineLacks(
            f"The builder {place.builder.name} cannot write a cache, since its engine uses the classic image store.",
            "Turn on the containerd image store, or give --builder a docker-container builder, as in buildkit/.",
        )
