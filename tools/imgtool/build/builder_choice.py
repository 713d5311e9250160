"""Gives each build a builder that can run its platform's programs, and a daemon to be verified in."""

import contextlib
from collections.abc import Mapping, Sequence

from imgtool.build.build_record import Build
from imgtool.config.platforms import Platform
from imgtool.engine.builders import Builder
from imgtool.engine.buildx import Buildx
from imgtool.engine.daemon import Daemon, connect


def assign(
    builds: Sequence[Build],
    names: Mapping[Platform | None, str],
    daemon: Daemon,
    buildx: Buildx,
    connections: contextlib.ExitStack,
) -> None:
    default = buildx.default_builder(daemon.machine())
    known: dict[str, tuple[Builder, Daemon]] = {}
    for build in builds:
        name = names.get(build.platform) or names.get(None) or default.name
        if name not in known:
            builder = buildx.find_builder(name, default)
            known[name] = builder, connections.enter_context(connect(name)) if builder.context else daemon
        build.builder, build.daemon = known[name]

    needs = dict.fromkeys((build.builder, build.platform, build.cell.project.config.base) for build in builds)
    for builder, platform, base in needs:
        if platform not in builder.native:
            buildx.require_emulation(builder, platform, base)
