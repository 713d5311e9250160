"""A whole build: check, plan, build, verify, publish.

There is one record for each platform of each cell. A cell with a failed finding goes no further, on any of its
platforms, and the other cells carry on.
"""

import contextlib
from collections.abc import Sequence

from imgtool.build import (
    Build,
    BuildOptions,
    bake,
    gate,
    grouped,
    passing,
    planning,
    preflight,
    reuse,
    verification,
)
from imgtool.console import note
from imgtool.engine import ImageBuilder
from imgtool.engine.daemon import Daemon
from imgtool.project.cells import Cell


def build_cells(cells: Sequence[Cell], options: BuildOptions, daemon: Daemon, buildx: ImageBuilder) -> list[Build]:
    with contextlib.ExitStack() as connections:
        # Check: refuse a lock, a builder or a login that cannot work, before any time is spent.
        builds = planning.checked_builds(cells)
        if len(passing(builds)) < len(builds):
            note("A lock that cannot work is not built. A finding can be waived in the config.")
        placed = preflight.assign_builders(passing(builds), options, daemon, buildx, connections)
        preflight.require_destinations(placed, options)

        # Plan: describe each image and render its Dockerfile.
        planned = [planning.plan_build(build, options) for build in placed]
        for build in planned:
            build.findings += preflight.check_sizes(build, options)
        planned = passing(planned)
        inputs = {build: reuse.inputs_of(build, options) for build in planned}
        image_ids = {build: reuse.find_unchanged(build, inputs[build]) for build in planned}
        changed = [build for build in planned if not image_ids[build]]
        # A reused image needs no room, but a limit that the user set holds for every build.
        preflight.require_disk_space(changed if options.min_free_gb is None else planned, options.min_free_gb)

        # Build: the images of one builder are made together. They arrive with no tag.
        for build, baked in bake.bake_builds(changed, buildx, options.debug).items():
            image_ids[build] = baked.image_ids
            reuse.explain_rebuild(build, inputs[build], baked)

        for cell in grouped(planned, lambda build: build.cell.name):
            # Verify: run the probes in each image that was built.
            verified = []
            for build in cell:
                if image_ids[build] and (image := verification.verify_build(build, image_ids[build], options)):
                    reuse.remember(image, inputs[build], was_baked=build in changed)
                    verified.append(image)

            # Publish: only if every platform of the cell passed.
            if all(build.ok for build in cell):
                gate.publish_cell(verified, options)
            else:
                gate.leave_untagged(verified)
        gate.note_old_runtimes(planned)
    return builds
