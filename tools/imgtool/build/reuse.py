"""Compares a build with earlier ones: what it may take from them, and why the rest ran again."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from imgprobe.errors import BadInput
from imgprobe.report import identity
from imgprobe.report.grouping import abridged
from imgtool.build import Build, BuildOptions
from imgtool.console import note
from imgtool.layers import digests
from imgtool.plan import SourceBuild
from imgtool.registry import Registry
from imgtool.registry.errors import RegistryFailed
from imgtool.store import image_inputs
from imgtool.store.image_inputs import ImageInputs

_MOST_NAMED = 6


def find_unchanged(build: Build, options: BuildOptions) -> None:
    """Describe the build's inputs, and give it the image that they gave before, if there is one."""
    project, context = build.cell.project, digests.of_files(build.files)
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
        now = _fingerprint(build, digests.of_files(build.files), _base_ids(build))
        fingerprint = fingerprint if now == fingerprint else None
    image_inputs.store(folder, build.name, fingerprint, build.image.id, build.inputs)


def compile_inputs(build: Build, pull: bool = False) -> list[tuple[SourceBuild, dict[str, str]]]:
    """Return each source build, with what a wheel must have been compiled from in order to replace it."""
    project, plan, context = build.cell.project, build.plan, digests.of_files(build.files)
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


def explain_rebuild(build: Build) -> None:
    earlier = image_inputs.previous(build.cell.project.folder, build.name)
    if not build.image_ids or earlier is None or build.bake_options.no_cache:
        return
    if lines := list(reasons(earlier, build.inputs, build.stages_that_ran)):
        note("\n  ".join([f"What was built again for {build.tag}, and why:", *lines]))


def reasons(old: ImageInputs, new: ImageInputs, ran: Collection[str]) -> Iterator[str]:
    system = _shared_changes(old.parts[digests.SYSTEM], new.parts[digests.SYSTEM])
    unexplained = []
    for name, inputs in new.parts.items():
        if name not in ran or name == digests.SYSTEM:
            continue
        if changes := digests.differences(_earlier(name, inputs, old), inputs):
            yield f"{name}: {abridged(changes, _MOST_NAMED) if name in old.parts or _is_layer(name) else 'it is new'}"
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


def _is_layer(name: str) -> bool:
    return name.startswith(("wheel-", "bucket-"))


def _earlier(name: str, inputs: Mapping[str, str], old: ImageInputs) -> Mapping[str, str]:
    """A large wheel's layer has its version in its name."""
    if name.startswith("wheel-") and name not in old.parts:
        return next((each for each in old.parts.values() if each.keys() == inputs.keys()), {})
    return old.parts.get(name, {})


def _changed_files(old: ImageInputs, new: ImageInputs) -> list[str]:
    home = next(iter(new.folders), "")

    def files(inputs: ImageInputs) -> dict[str, str]:
        found = inputs.project_files.items()
        return {path.removeprefix(f"{home}/"): digests.combined(x) for path, x in found if x != "folder"}

    return digests.differences(files(old), files(new))
