"""Finds out before building what would otherwise fail only afterwards: the builder, the registry and the disk."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool import context
from imgtool.build import Build, BuildOptions, Placed, Planned, grouped
from imgtool.check import base_image
from imgtool.config import limits, references
from imgtool.console import note
from imgtool.engine import ImageBuilder, client
from imgtool.engine.buildx import Builder
from imgtool.engine.daemon import Daemon, connect
from imgtool.layers import Maker, Stages
from imgtool.layers.packed import Packed
from imgtool.locks import Package
from imgtool.plan import Plan, labels, size
from imgtool.publish import GB, LARGE_LAYER_REMEDY, image_file
from imgtool.registry import Registry
from imgtool.registry.errors import RegistryFailed
from imgtool.render.stages import layer_count
from imgtool.store import history

# A file of the project is held in the context, in its layer and in the image, and compressed once more.
_PER_PROJECT_BYTE = 4
# A base is held as it was downloaded, and unpacked to about twice that.
_PER_BASE_BYTE = 3
_SYSTEM = 2 * GB


def assign_builders(
    builds: Sequence[Build],
    options: BuildOptions,
    daemon: Daemon,
    buildx: ImageBuilder,
    connections: contextlib.ExitStack,
) -> list[Placed]:
    default = buildx.default_builder(daemon.machine())
    known: dict[str, tuple[Builder, Daemon]] = {}
    placed = []
    for build in builds:
        name = options.builders.get(build.platform) or options.builders.get(None) or default.name
        if name not in known:
            builder = buildx.find_builder(name, default)
            known[name] = builder, connections.enter_context(connect(name)) if builder.context else daemon
        placed.append(
            Placed(build.cell, build.resolved, build.findings, *known[name], _maker(build, *known[name], options))
        )

    for builder, platform, base in dict.fromkeys((x.builder, x.platform, x.cell.project.config.base) for x in placed):
        if platform not in builder.native:
            buildx.require_emulation(builder, platform, base)
    return placed


def _maker(build: Build, builder: Builder, daemon: Daemon, options: BuildOptions) -> Maker:
    is_near = builder.in_engine and builder.context is None and not daemon.is_over_ssh()
    # Only BuildKit knows what a project's own templates do with the stages, and how to read its other kinds of cache.
    needs_buildkit = build.cell.project.config.templates is not None or options.caches.has_raw
    if options.pack and is_near and not needs_buildkit and daemon.keeps_compressed_layers():
        return Packed(daemon)
    return Stages()


def require_destinations(builds: Sequence[Placed], options: BuildOptions) -> None:
    """Raise unless the cache, the registry and the files that were asked for can be written."""
    for build in builds:
        if options.caches.written and client.current().program == "podman":
            raise BadInput("--cache-to writes a cache of buildx, and the engine is Podman.", "Leave out --cache-to.")
        if options.caches.written and not build.keeps_manifests:
            raise MachineLacks(
                f"The builder {build.builder.name} cannot write a cache, since Docker uses the classic image store.",
                "Turn on the containerd image store, or give --builder a docker-container builder, as in buildkit/.",
            )
    if options.push:
        if not all(build.cell.tag_was_chosen for build in builds):
            raise BadInput("--push needs a tag that names a repository.", "Give one with --tag, or in the config.")
        for build in {references.repository(each.tag): each for each in builds}.values():
            build.registry.require_write_access(build.tag)

    paths = [path for build in builds if (path := options.export_path(build))]
    if len(set(paths)) < len(paths):
        raise BadInput("Several images would be exported to one file.", "Put {name} in the name given to --export.")
    for path in paths:
        image_file.require_writable(path)
    if folder := options.sbom_folder:
        existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise BadInput(f"An SBOM cannot be written to {folder}.", "Give --sbom a writable folder.")


def check_sizes(build: Planned, options: BuildOptions) -> Iterator[Finding]:
    """Check the number of layers, the project's files, and for a push each layer's size."""
    # A base that Docker does not have yet counts as one layer.
    bases = {base: len(image.layer_ids) for base in build.plan.bases if (image := build.daemon.image(base))}
    dockerfile = build.files["Dockerfile"]
    assert isinstance(dockerfile, tuple)
    limits.require(limits.LAYERS, layer_count(dockerfile[0].decode(), bases), f"{build.tag}, with its base")

    for finding in context.check_size(build.cell.project.folder, build.files):
        # The report comes only after the time has been spent.
        note(f"{finding.message} {finding.remedy}")
        yield finding

    limit = build.cell.project.config.max_layer_gb
    for layer in build.plan.layers if options.push else ():
        # A layer is about as large as its wheels, which are compressed too.
        if (found := sum(map(size, layer.packages)) / GB) > limit:
            message = f"The layer {layer.name} contains {found:.3g} GB of wheels, and the limit is {limit:g} GB."
            yield Finding(
                "check.push", "fail", None, "read", build.tag, f"{message} Nothing was built.", LARGE_LAYER_REMEDY
            )


def require_disk_space(builds: Sequence[Planned], min_free_gb: float | None) -> None:
    for group in grouped(builds, lambda build: build.builder):
        here, first = [build for build in group if build.builder.in_engine], group[0]
        besides = _PER_PROJECT_BYTE * context.size({item for build in here for item in build.files.values()})
        if min_free_gb is None:
            besides += _PER_BASE_BYTE * _absent_base_bytes(here)
        plans, folder = [build.plan for build in here], first.cell.project.folder
        check_disk(first.daemon, first.layers, plans, min_free_gb, besides, history.attempted(folder))
        history.add_attempted(folder, wheel_names(plans))


def _absent_base_bytes(builds: Sequence[Planned]) -> int:
    users = {(base, x.platform): x for x in builds for base in x.plan.bases if not base_image.is_bare_system(base)}
    return sum(_download_size(build, base) for (base, _), build in users.items())


def _download_size(build: Planned, base: str) -> int:
    # BuildKit keeps a base that it pulled, though Docker does not list it.
    if build.daemon.image(base) or built_before(build.daemon, build.plan):
        return 0
    try:
        return Registry(note, False, build.cell.project.access.ca_bundle).download_size(base, build.platform)
    except RegistryFailed:
        # The build itself will say why the base cannot be had.
        return 0


def _packages(plans: Iterable[Plan]) -> set[Package]:
    return {package for plan in plans for venv in plan.venvs for package in venv.packages}


def wheel_names(plans: Iterable[Plan]) -> set[str]:
    return {package.wheels[0].name for package in _packages(plans) if package.wheels}


def built_before(daemon: Daemon, plan: Plan) -> bool:
    return daemon.has_image_with([labels.SCHEMA, f"{labels.TITLE}={plan.name}"])


def check_disk(
    daemon: Daemon,
    layers: Maker,
    plans: Sequence[Plan],
    least_gb: float | None,
    besides: int,
    attempted: Collection[str],
) -> None:
    """`besides` is what the project's files and the bases need. Earlier builds set out to install `attempted`."""
    if not (known := daemon.free_space()):
        return
    folder, free = known
    is_warm = bool(wheel_names(plans).intersection(attempted))
    if least_gb is None:
        needed = _SYSTEM + besides + layers.peak_disk * sum(map(size, _packages(plans)))
        # An earlier image of a project probably shares most of its layers with this one. Asking takes a while.
        if needed > free:
            packages = _packages(plan for plan in plans if not built_before(daemon, plan))
            needed = _SYSTEM + besides + layers.peak_disk * sum(map(size, packages))
            # The cache does not say whose wheels it has, so only those that this project began to install count.
            if begun := sum(size(each) for each in packages if each.wheels and each.wheels[0].name in attempted):
                needed -= layers.spared_disk(daemon, begun)
        least_gb = needed / GB
    if free < least_gb * GB:
        prune = "`imgtool prune` or `docker buildx prune`"
        if is_warm:
            prune = "`imgtool prune --keep-cache`, which spares the cache that this build reuses"
        raise MachineLacks(
            f"The build needs about {least_gb:.0f} GB in {folder}, and {free / GB:.1f} GB is free.",
            f"Free disk space with {prune}, or set another limit with --min-free-gb.",
        )
