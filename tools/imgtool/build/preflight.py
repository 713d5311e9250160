"""Finds out before building what would otherwise fail only afterwards: the builder, the registry and the disk."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool import context, plan
from imgtool.build import Build, BuildOptions, by_builder
from imgtool.check import base_image
from imgtool.config import limits, references
from imgtool.config.platforms import Platform
from imgtool.console import note
from imgtool.engine.buildx import Builder, Buildx
from imgtool.engine.daemon import Daemon, connect
from imgtool.locks import Package
from imgtool.plan import Plan, labels, size
from imgtool.publish import GB, LARGE_LAYER_REMEDY, image_file
from imgtool.registry import Registry
from imgtool.registry.errors import RegistryFailed
from imgtool.render import layer_count
from imgtool.store import history

_GB = 10**9
# A wheel is held unpacked in its stage, in its layer and in the image, and compressed once more.
_PER_DOWNLOADED_BYTE = 7
# The build cache keeps all of that but the image's copy.
_CACHED_PER_DOWNLOADED_BYTE = 5
# A file of the project is held in the context, in its layer and in the image, and compressed once more.
_PER_PROJECT_BYTE = 4
# A base is held as it was downloaded, and unpacked to about twice that.
_PER_BASE_BYTE = 3
_SYSTEM = 2 * _GB


def assign_builders(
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
        size = sum(map(plan.size, packages)) / GB
        if size > limit:
            message = (
                f"The layer {layer.name} contains {size:.3g} GB of wheels, and the limit is {limit:g} GB. "
                "Nothing was built."
            )
            found.append(Finding("check.push", "fail", None, "read", build.cell.tag, message, LARGE_LAYER_REMEDY))
    return found


def large_files(build: Build) -> list[Finding]:
    found = context.check_size(build.cell.project.folder, build.files)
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
        check_disk(group[0].daemon, plans, min_free_gb, context.size(files), bases, history.attempted(folder))
        history.add_attempted(folder, wheel_names(plans))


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
    if built_before(build.daemon, build.plan):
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


def needed_bytes(plans: Iterable[Plan]) -> int:
    return _SYSTEM + _PER_DOWNLOADED_BYTE * sum(map(size, _packages(plans)))


def _cached_bytes(daemon: Daemon, plans: Iterable[Plan], attempted: Collection[str]) -> int:
    """The cache does not say whose wheels it has, so only those that this project began to install count."""
    known = [package for package in _packages(plans) if package.wheels and package.wheels[0].name in attempted]
    most = _CACHED_PER_DOWNLOADED_BYTE * sum(map(size, known))
    return most and min(most, sum(daemon.own_build_cache().values()))


def built_before(daemon: Daemon, plan: Plan) -> bool:
    return daemon.has_image_with([labels.SCHEMA, f"{labels.TITLE}={plan.name}"])


def check_disk(
    daemon: Daemon,
    plans: Sequence[Plan],
    least_gb: float | None,
    project_bytes: int = 0,
    base_bytes: int = 0,
    attempted: Collection[str] = (),
) -> None:
    """`base_bytes` is the download of the base images that Docker does not have yet.

    `attempted` has the names of the wheels that earlier builds of the project set out to install.
    """
    if not (known := daemon.free_space()):
        return
    folder, free = known
    is_warm = bool(wheel_names(plans).intersection(attempted))
    if least_gb is None:
        besides = _PER_PROJECT_BYTE * project_bytes + _PER_BASE_BYTE * base_bytes
        needed = besides + needed_bytes(plans)
        # An earlier image of a project probably shares most of its layers with this one. Asking takes a while.
        if needed > free:
            imageless = [plan for plan in plans if not built_before(daemon, plan)]
            needed = besides + needed_bytes(imageless) - _cached_bytes(daemon, imageless, attempted)
        least_gb = needed / _GB
    if free < least_gb * _GB:
        prune = "`imgtool prune` or `docker buildx prune`"
        if is_warm:
            prune = "`imgtool prune --keep-cache`, which spares the cache that this build reuses"
        raise MachineLacks(
            f"The build needs about {least_gb:.0f} GB in {folder}, and {free / _GB:.1f} GB is free.",
            f"Free disk space with {prune}, or set another limit with --min-free-gb.",
        )
