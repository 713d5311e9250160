"""Says why each stage that was not taken from the cache ran again."""

from collections.abc import Collection, Iterator, Mapping

from imgprobe.report.grouping import abridged
from imgtool.build.build_record import Build
from imgtool.console import note
from imgtool.layers import digests
from imgtool.store import image_inputs
from imgtool.store.image_inputs import ImageInputs

_MOST_NAMED = 6


def explain(build: Build) -> None:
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
