"""A whole build: check, plan, build, verify, publish.

Each step adds to a `Build` record, of which there is one for each platform of each cell. A cell with a failed finding
goes no further, on any of its platforms, and the other cells carry on.
"""

import contextlib
from collections.abc import Sequence

from imgtool.build import (
    Build,
    BuildOptions,
    bake,
    by_cell,
    gate,
    lock_check,
    passing,
    planning,
    preflight,
    reuse,
    verification,
)
from imgtool.console import note
from imgtool.engine.buildx import Buildx
from imgtool.engine.daemon import Daemon
from imgtool.project.cells import Cell


def build_cells(cells: Sequence[Cell], options: BuildOptions, daemon: Daemon, buildx: Buildx) -> list[Build]:
    with contextlib.ExitStack() as connections:
        # Check: refuse a lock, a builder or a login that cannot work, before any time is spent.
        builds = lock_check.checked_builds(cells)
        if len(passing(builds)) < len(builds):
            note("A lock that cannot work is not built. A finding can be waived in the config.")
        preflight.assign_builders(passing(builds), options.builders, daemon, buildx, connections)
        if options.caches.written:
            preflight.require_cache_export(passing(builds))
        if options.push:
            preflight.require_registry_access(passing(builds))
        preflight.require_writable_outputs(passing(builds), options)

        # Plan: describe each image and render its Dockerfile.
        for build in passing(builds):
            planning.plan_build(build, options)
            preflight.require_few_layers(build)
            build.findings += preflight.large_files(build)
            if options.push:
                build.findings += preflight.oversized_layers(build)
            reuse.find_unchanged(build, options)
        planned = passing(builds)
        changed = [build for build in planned if not build.image_ids]
        # A reused image needs no room, but a limit that the user set holds for every build.
        preflight.require_disk_space(changed if options.min_free_gb is None else planned, options.min_free_gb)

        # Build: one bake run for each builder. The images arrive with no tag.
        bake.bake_builds(changed, buildx)
        for build in changed:
            reuse.explain_rebuild(build)

        for cell_builds in by_cell(planned):
            # Verify: run the probes in each image that was built.
            for build in cell_builds:
                verification.verify_build(build, options)
                reuse.remember(build, was_baked=build in changed)

            # Publish: only if every platform of the cell passed.
            gate.publish_cell(cell_builds, options)
        gate.note_old_runtimes(builds)
    return builds
