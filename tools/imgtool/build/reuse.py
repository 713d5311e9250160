"""What a build may take from an earlier one with the same inputs: the whole image, or a compiled wheel."""

import contextlib
from collections.abc import Sequence

from imgprobe.errors import BadInput
from imgprobe.report import identity
from imgtool.build.build_record import Build, BuildOptions
from imgtool.console import note
from imgtool.layers import digests
from imgtool.plan.model import SourceBuild
from imgtool.registry.registry import Registry
from imgtool.registry.registry_errors import RegistryFailed
from imgtool.store import image_inputs


def find_unchanged(build: Build, options: BuildOptions) -> None:
    """Describe the build's inputs, and give it the image that they gave before, if there is one."""
    project, context = build.cell.project, digests.digests(build.files)
    bases = _base_ids(build) if _can_be_reused(build, options) else [None]
    build.fingerprint = _fingerprint(build, context, bases)
    build.inputs = digests.of_plan(project, build.plan, context, bases[0])
    if not build.fingerprint:
        return
    for id in image_inputs.images_with(project.folder, build.fingerprint):
        with contextlib.suppress(BadInput):
            build.image_ids = [build.daemon.find_image(id).id]
            note(f"Nothing that goes into {build.tag} has changed, so its image is reused.")
            return


def remember(build: Build, was_baked: bool) -> None:
    if not build.image:
        return
    folder, fingerprint = build.cell.project.folder, build.fingerprint
    # These flags fetch what no fingerprint sees, such as a newer apt package. A later build must not go back on that.
    if build.bake_options.no_cache or build.bake_options.pull:
        image_inputs.forget_fingerprints(folder)
    # A file may have been edited, or the base retagged, while the build ran.
    if fingerprint and was_baked:
        now = _fingerprint(build, digests.digests(build.files), _base_ids(build))
        fingerprint = fingerprint if now == fingerprint else None
    image_inputs.store(folder, build.name, fingerprint, build.image.id, build.inputs)


def compile_inputs(build: Build, pull: bool = False) -> list[tuple[SourceBuild, dict[str, str]]]:
    """Return each source build, with what a wheel must have been compiled from in order to replace it."""
    project, plan, context = build.cell.project, build.plan, digests.digests(build.files)
    base_id = _portable_id(build, plan.build_base or plan.base, pull)
    return [(each, digests.of_source_build(project, plan, each, context, base_id)) for each in plan.builds]


def _can_be_reused(build: Build, options: BuildOptions) -> bool:
    """A project's own template can read other images and addresses, which only BuildKit can look up."""
    needs_buildkit = options.push or options.pull or options.no_cache or options.caches.written
    return build.builder.in_engine and not needs_buildkit and build.cell.project.config.templates is None


def _fingerprint(build: Build, context: dict[str, str], bases: Sequence[str | None]) -> str | None:
    if None in bases:
        return None
    return digests.combined([context, bases, build.platform.docker, build.bake_options.output])[:32]


def _base_ids(build: Build) -> list[str | None]:
    return [_base_id(build, base) for base in (build.plan.base, build.plan.build_base) if base]


def _base_id(build: Build, base: str) -> str | None:
    """BuildKit takes the daemon's image of that name, and otherwise asks the registry."""
    if digest := identity.digest_in(base):
        return digest
    with contextlib.suppress(BadInput):
        image = build.daemon.find_image(base)
        # For another platform, BuildKit may take either.
        return image.id if image.machine == build.platform.name and not build.plan.cross else None
    return _in_registry(build, base)


def _portable_id(build: Build, base: str, pull: bool) -> str | None:
    """Prefer the registry's digest, by which a machine that has not pulled the base knows it too."""
    if digest := identity.digest_in(base):
        return digest
    if build.builder.in_engine and not pull:
        with contextlib.suppress(BadInput):
            image = build.daemon.find_image(base)
            if image.machine == build.platform.name:
                return min(image.digests[1:], default=image.id)
    return _in_registry(build, base)


def _in_registry(build: Build, base: str) -> str | None:
    try:
        return Registry(note, False, build.cell.project.access.ca_bundle).manifest(base)[0]
    except RegistryFailed:
        return None
