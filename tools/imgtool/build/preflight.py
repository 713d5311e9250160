"""Finds out before building what would otherwise fail only afterwards."""

import contextlib
import os
from collections.abc import Sequence

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool.build import disk
from imgtool.build.build_record import Build, BuildOptions, by_builder
from imgtool.check import base_image
from imgtool.config import limits, references
from imgtool.console import note
from imgtool.context import context, size_limit
from imgtool.plan import model
from imgtool.publish import image_file
from imgtool.publish.push import GB, LARGE_LAYER_REMEDY
from imgtool.registry.registry import Registry
from imgtool.registry.registry_errors import RegistryFailed
from imgtool.render import layer_count
from imgtool.store import history


def require_cache_export(builds: Sequence[Build]) -> None:
    for build in builds:
        if not build.keeps_manifests:
            raise MachineLacks(
                f"The builder {build.builder.name} cannot write a cache, since Docker uses the classic image store.",
                "Turn on the containerd image store, or give --builder a docker-container builder, as in buildkit/.",
            )


def require_registry_access(builds: Sequence[Build]) -> None:
    if not all(build.cell.tag_was_chosen for build in builds):
        raise BadInput("--push needs a tag that names a repository.", "Give one with --tag, or in the config.")
    for build in {references.repository(each.tag): each for each in builds}.values():
        build.registry.require_write_access(build.tag)


def require_writable_outputs(builds: Sequence[Build], options: BuildOptions) -> None:
    paths = [path for build in builds if (path := options.export_path(build))]
    if len(set(paths)) < len(paths):
        raise BadInput("Several images would be exported to one file.", "Put {name} in the name given to --export.")
    for path in paths:
        image_file.require_writable(path)
    if folder := options.sbom_folder:
        existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise BadInput(f"An SBOM cannot be written to {folder}.", "Give --sbom a writable folder.")


def require_few_layers(build: Build) -> None:
    """A base that Docker does not have yet counts as one layer."""
    bases = {}
    for base in filter(None, (build.plan.base, build.plan.build_base)):
        with contextlib.suppress(BadInput):
            bases[base] = len(build.daemon.find_image(base).layer_ids)
    dockerfile = build.files["Dockerfile"]
    assert isinstance(dockerfile, tuple)
    limits.require(limits.LAYERS, layer_count(dockerfile[0].decode(), bases), f"{build.tag}, with its base")


def oversized_layers(build: Build) -> list[Finding]:
    """A layer is about as large as its wheels, which are compressed too."""
    limit = build.cell.project.config.max_layer_gb
    found = []
    for layer in build.plan.layers:
        packages = {package for part in layer.parts for package in part.packages}
        size = sum(map(model.size, packages)) / GB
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
        bases = _absent_base_bytes(group) if plans and min_free_gb is None else 0
        folder = group[0].cell.project.folder
        disk.check(group[0].daemon, plans, min_free_gb, context.size(files), bases, history.attempted(folder))
        history.add_attempted(folder, disk.wheel_names(plans))


def _absent_base_bytes(builds: Sequence[Build]) -> int:
    sizes = {}
    for build in builds:
        for base in filter(None, (build.plan.base, build.plan.build_base)):
            if not base_image.is_bare_system(base) and (base, build.platform) not in sizes:
                sizes[base, build.platform] = _download_size(build, base)
    return sum(sizes.values())


def _download_size(build: Build, base: str) -> int:
    with contextlib.suppress(BadInput):
        build.daemon.find_image(base)
        return 0
    # BuildKit keeps a base that it pulled, though Docker does not list it.
    if disk.built_before(build.daemon, build.plan):
        return 0
    try:
        return Registry(note, False, build.cell.project.access.ca_bundle).download_size(base, build.platform)
    except RegistryFailed:
        # The build itself will say why the base cannot be had.
        return 0
