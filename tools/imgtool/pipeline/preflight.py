"""Finds out before building what would otherwise fail only afterwards."""

from collections.abc import Sequence

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool.console import note
from imgtool.engine import disk, logins
from imgtool.image import references, registry
from imgtool.pipeline.build_record import Build, by_builder
from imgtool.pipeline.cells import Cell
from imgtool.plan import layers
from imgtool.project import context, size_limit
from imgtool.publish.push import GB, LARGE_LAYER_REMEDY


def require_cache_export(builds: Sequence[Build]) -> None:
    for build in builds:
        if not build.keeps_manifests:
            raise MachineLacks(
                f"The builder {build.builder.name} cannot write a cache, since Docker uses the classic image store.",
                "Turn on the containerd image store, or give --builder a docker-container builder, as in buildkit/.",
            )


def require_registry_access(cells: Sequence[Cell]) -> None:
    if not all(cell.tag_was_chosen for cell in cells):
        raise BadInput("--push needs a tag that names a repository.", "Give one with --tag, or in the config.")
    for tag in {references.registry(cell.tag): cell.tag for cell in cells}.values():
        try:
            registry.Registry(note).manifest(tag)
        except registry.Absent:
            pass
        except registry.Refused as error:
            # Some registries refuse to speak of a repository that a first push would make.
            if not logins.has_login(tag):
                raise
            note(f"The push may fail. {error}")


def oversized_layers(build: Build) -> list[Finding]:
    """A layer is about as large as its wheels, which are compressed too."""
    limit = build.cell.project.config.max_layer_gb
    found = []
    for layer in build.plan.layers:
        packages = {package for part in layer.parts for package in part.packages}
        size = sum(map(layers.size, packages)) / GB
        if size > limit:
            message = (
                f"The layer {layer.name} contains {size:.3g} GB of wheels, and the limit is {limit:g} GB. "
                "Nothing was built."
            )
            found.append(Finding("check.push", "fail", None, "read", build.cell.tag, message, LARGE_LAYER_REMEDY))
    return found


def large_files(build: Build) -> list[Finding]:
    found = size_limit.check(build.cell.project.folder, build.files)
    for finding in found:
        # The report comes only after the time has been spent.
        note(f"{finding.message} {finding.remedy}")
    return found


def require_disk_space(builds: Sequence[Build], min_free_gb: float | None) -> None:
    for group in by_builder(builds):
        plans = [build.plan for build in group if build.builder.in_engine]
        files = {item for build in group if build.builder.in_engine for item in build.files.values()}
        disk.check(group[0].daemon, plans, min_free_gb, context.size(files))
