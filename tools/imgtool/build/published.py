"""Lets a checkout use an image that another machine built: finds it in its registry, and works out what to mount."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from imgprobe.audit.contents import InstalledPackage
from imgprobe.errors import ToolError
from imgprobe.report.grouping import abridged
from imgtool import inspection
from imgtool.build import planning
from imgtool.config import config_file, references
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image
from imgtool.layers import digests
from imgtool.plan import labels
from imgtool.plan.inputs import Resolved
from imgtool.project import cells, git
from imgtool.project.cells import Cell, ProjectOptions
from imgtool.project.resolve import resolve
from imgtool.registry import Registry
from imgtool.registry.errors import RegistryFailed
from imgtool.store import image_inputs
from imgtool.store.image_inputs import ImageInputs

_MOST_NAMED = 8


def _cells_of(folder: Path) -> list[Cell]:
    """Only a folder with a config says which images are its own."""
    config, origin = config_file.find(folder)
    if origin is None or not (config.matrix or config.arch):
        return []
    options = ProjectOptions(folder, {})
    return [*(cells.plain(options) if config.arch else ()), *(cells.of_matrix(options, ()) if config.matrix else ())]


def fetch(folder: Path, daemon: Daemon) -> str | None:
    """Return the name of the image that was pushed for the folder's config. One with its lock is preferred."""
    config, _ = config_file.find(folder)
    if not (config.tag or config.matrix):
        return None
    candidates: list[tuple[bool, str, Registry | None]] = []
    for cell in cells.for_machine(_cells_of(folder), daemon.machine()):
        if not references.named_registry(cell.tag) or cells.is_foreign(cell.platforms[0]):
            continue
        lock, here = resolve(cell.project, cell.platforms[0]).lock_sha256, daemon.image(cell.tag)
        if here and here.labels.get(labels.LOCK) == lock:
            return cell.tag
        registry = Registry(note, False, cell.project.access.ca_bundle)
        try:
            matches = any(each.get(labels.LOCK) == lock for each in registry.labels(cell.tag))
        except RegistryFailed as error:
            note(f"{cell.tag} cannot be pulled: {error.cause}")
            candidates += [(False, cell.tag, None)] if here else []
            continue
        candidates.append((matches, cell.tag, registry))
        if matches:
            break
    if not candidates:
        return None
    _, tag, source = max(candidates, key=lambda each: each[0])
    if source:
        note(f"No image has been built here, so {tag} is pulled.")
        source.pull_with_progress(tag)
    return tag


def adopt(folder: Path, daemon: Daemon, image: Image) -> ImageInputs | None:
    """Return what the image was built from, if it is an image of the folder's project."""
    if labels.SCHEMA not in image.labels:
        return None
    try:
        own = [cell for cell in _cells_of(folder) if cell.project.name == image.labels.get(labels.TITLE)]
        if not own:
            return None
        cell = max(own, key=lambda each: (each.tag in image.tags, str(each.arch) == image.labels.get(labels.ARCH)))
        resolved = resolve(cell.project, cell.platforms[0])
        plan, files, _ = planning.context_of(cell.project, cell.arch, resolved, False)
    except ToolError as error:
        note(error.cause)
        return None
    if plan.workdir and plan.workdir != image.workdir:
        return None
    inputs = digests.of_plan(cell.project, plan, digests.of_files(files), None)
    # A file that the image's commit had and this checkout lacks was not generated, and must not come back.
    commit, copied = image.labels.get(labels.REVISION, ""), dict(inputs.project_files)
    for target, source in inputs.folders.items():
        copied |= {f"{target}/{path}": "" for path in git.tracked_at(Path(source), commit)}
    inputs = replace(inputs, project_files=copied)
    if differences := list(_differences(folder, daemon, image, resolved)):
        note(" ".join([*differences, "`imgtool build` makes an image for this checkout."]))
    else:
        image_inputs.store(folder, "pulled", None, image.id, inputs)
    return inputs


def _differences(folder: Path, daemon: Daemon, image: Image, resolved: Resolved) -> Iterator[str]:
    if image.labels.get(labels.LOCK) != resolved.lock_sha256:
        changes = _package_changes(inspection.describe(daemon, image).contents.packages, resolved)
        how = f": {abridged(changes, _MOST_NAMED)}" if changes else ", though with the same packages"
        yield f"{image.title} was built from another lock{how}."
    if git.has_changed(folder / config_file.NAME, image.labels.get(labels.REVISION, "")):
        yield f"{config_file.NAME} has changed since the commit that {image.title} was built from."


def _package_changes(installed: Sequence[InstalledPackage], resolved: Resolved) -> list[str]:
    changes = []
    for venv in resolved.venvs:
        inside = [each for each in installed if each.place == venv.path]
        theirs: Mapping[str, str] = {canonicalize_name(each.name): each.version for each in inside}
        # A local package's version may be known only once it is built.
        ours = {name: version or theirs.get(name, "") for name, version in venv.versions.items()}
        changes += digests.differences(theirs, ours)
    return list(dict.fromkeys(changes))
