"""Compares a build with earlier ones: what it may take from them, and why the rest ran again."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from imgprobe.report import identity
from imgprobe.report.grouping import abridged
from imgtool import store
from imgtool.build import BuildOptions, Planned, Verified
from imgtool.console import note
from imgtool.layers import Baked, digests
from imgtool.plan import SourceBuild
from imgtool.registry import Registry
from imgtool.registry.errors import RegistryFailed
from imgtool.store import image_inputs
from imgtool.store.image_inputs import ImageInputs

_MOST_NAMED = 6


class Inputs(NamedTuple):
    described: ImageInputs
    fingerprint: str | None
    """This is a digest of everything that decides the image, if all of that is known."""


def inputs_of(build: Planned, options: BuildOptions) -> Inputs:
    context = digests.of_files(build.files)
    bases = base_ids(build) if _can_be_reused(build, options) else [None]
    return Inputs(
        digests.of_plan(build.cell.project, build.plan, context, bases[0]), _fingerprint(build, context, bases)
    )


def find_unchanged(build: Planned, inputs: Inputs) -> Sequence[str]:
    """Return the id of the image that the same inputs gave before, if Docker still has it."""
    for id in image_inputs.images_with(build.cell.project.folder, inputs.fingerprint) if inputs.fingerprint else ():
        if image := build.daemon.image(id):
            note(f"Nothing that goes into {build.tag} has changed, so its image is reused.")
            return [image.id]
    return []


def remember(build: Verified, inputs: Inputs, was_baked: bool) -> None:
    folder, fingerprint = build.cell.project.folder, inputs.fingerprint
    # These flags fetch what no fingerprint sees, such as a newer apt package. A later build must not go back on that.
    if build.bake_options.no_cache or build.bake_options.pull:
        image_inputs.forget_fingerprints(folder)
    # A file may have been edited, or the base retagged, while the build ran.
    if fingerprint and was_baked and fingerprint != _fingerprint(build, digests.of_files(build.files), base_ids(build)):
        fingerprint = None
    image_inputs.store(folder, build.name, fingerprint, build.image.id, inputs.described)


def compile_inputs(build: Planned, pull: bool = False) -> list[tuple[SourceBuild, dict[str, str]]]:
    """Return each source build, with what a wheel must have been compiled from in order to replace it."""
    project, plan, context = build.cell.project, build.plan, digests.of_files(build.files)
    base_id = _portable_id(build, plan.build_base or plan.base, pull)
    return [(each, digests.of_source_build(project, plan, each, context, base_id)) for each in plan.builds]


def _can_be_reused(build: Planned, options: BuildOptions) -> bool:
    """A project's own template can read other images and addresses, which only BuildKit can look up."""
    needs_buildkit = options.push or options.pull or options.no_cache or options.caches.written
    return build.builder.in_engine and not needs_buildkit and build.cell.project.config.templates is None


def _fingerprint(build: Planned, context: dict[str, str], bases: Sequence[str | None]) -> str | None:
    if None in bases:
        return None
    return store.digest([context, bases, build.platform.docker, build.bake_options.output])[:32]


def base_ids(build: Planned) -> list[str | None]:
    return [_base_id(build, base) for base in build.plan.bases]


def _base_id(build: Planned, base: str) -> str | None:
    """BuildKit takes the daemon's image of that name, and otherwise asks the registry."""
    if digest := identity.digest_in(base):
        return digest
    if image := build.daemon.image(base):
        # For another platform, BuildKit may take either.
        return image.id if image.machine == build.platform.name and not build.plan.cross else None
    return _in_registry(build, base)


def _portable_id(build: Planned, base: str, pull: bool) -> str | None:
    """Prefer the registry's digest, by which a machine that has not pulled the base knows it too."""
    if digest := identity.digest_in(base):
        return digest
    image = build.daemon.image(base) if build.builder.in_engine and not pull else None
    if image and image.machine == build.platform.name:
        return min(image.digests[1:], default=image.id)
    return _in_registry(build, base)


def _in_registry(build: Planned, base: str) -> str | None:
    try:
        return Registry(note, False, build.cell.project.access.ca_bundle).manifest(base)[0]
    except RegistryFailed:
        return None


def explain_rebuild(build: Planned, inputs: Inputs, baked: Baked) -> None:
    earlier = image_inputs.previous(build.cell.project.folder, build.name)
    if earlier and not build.bake_options.no_cache:
        layers = [layer.name for layer in build.plan.layers if layer.name in baked.stages_that_ran]
        if lines := list(reasons(earlier, inputs.described, layers, baked.stages_that_ran)):
            note("\n  ".join([f"What was built again for {build.tag}, and why:", *lines]))


def reasons(old: ImageInputs, new: ImageInputs, layers: Collection[str], steps: Collection[str]) -> Iterator[str]:
    """Say why each of these layers was made again, and why each of these steps ran."""
    system = _shared_changes(old.parts[digests.SYSTEM], new.parts[digests.SYSTEM])
    unexplained = []
    for name, inputs in new.parts.items():
        if name not in (*layers, *steps) or name == digests.SYSTEM:
            continue
        earlier = old.parts.get(name)
        if earlier is None and name in layers:
            # A layer's name may change with its packages' versions.
            earlier = next((each for each in old.parts.values() if each.keys() == inputs.keys()), {})
        if changes := digests.differences(earlier or {}, inputs):
            yield f"{name}: {'it is new' if earlier is None else abridged(changes, _MOST_NAMED)}"
        elif name.startswith("steps.final"):
            yield f"{name}: it runs after any change to the image"
        else:
            unexplained.append(name)
    if unexplained:
        cause = ", ".join(system) or "something below changed, or the builder's cache no longer has it"
        yield f"{abridged(unexplained, _MOST_NAMED)}: {cause}"
    if files := _changed_files(old, new):
        yield f"the project's files: {abridged(files, _MOST_NAMED)}"


def _shared_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The base's content is not looked up in every build."""
    both = old.keys() & new.keys()
    return digests.differences(*({name: each[name] for name in new if name in both} for each in (old, new)))


def _changed_files(old: ImageInputs, new: ImageInputs) -> list[str]:
    home = next(iter(new.folders), "")

    def files(inputs: ImageInputs) -> dict[str, str]:
        found = inputs.project_files.items()
        return {path.removeprefix(f"{home}/"): store.digest(x) for path, x in found if x != "folder"}

    return digests.differences(files(old), files(new))
