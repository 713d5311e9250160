"""Exports, tags and pushes a cell's images, but only if every one of them passed. A failure moves no tag."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imgprobe import files
from imgprobe.errors import ToolError
from imgprobe.findings import Finding
from imgprobe.system import dpkg
from imgtool import console, publish, store
from imgtool.build import Build, BuildOptions
from imgtool.config import references
from imgtool.console import note
from imgtool.engine.daemon import Image
from imgtool.publish import TagMoves, Upload, image_file, refusal, sbom, tagged
from imgtool.store import history

_NOT_PROBED = {
    "emulated": "It was audited, and some probes ran under emulation. Verify it on a machine with its CPU.",
    "audited": "It was only audited, and no probe ran in it. Verify it on a machine with its CPU.",
    "none": "No probe ran in it.",
}


@console.doing("exporting and tagging the image.")
def publish_cell(builds: Sequence[Build], options: BuildOptions) -> None:
    images = {build: build.image for build in builds if build.image}
    if not all(build.ok for build in builds):
        _leave_untagged(images, "Another platform's image failed")
        return

    # All that can be refused comes before the first tag moves.
    for build, image in images.items():
        build.findings += _before_tagging(build, image, options)
        if not build.ok:
            _say_not_moved(images, f"{build.findings[-1].id} failed")
            return

    # Docker pushes only what has the tag locally, so that moves first, and moves back if the push fails.
    with TagMoves() as moves:
        for build, image in images.items():
            moves.move(build.daemon, image, _tag_of(build, builds[0]))
        pushed = [_push(images)] if options.push else []
        if any(finding.status == "fail" for finding in pushed):
            builds[-1].findings += pushed
            _say_not_moved(images, "The push failed")
            return
        moves.keep()

    for build, image in images.items():
        build.findings.append(_tagged(build, image, _tag_of(build, builds[0])))
    builds[-1].findings += pushed
    if builds[0].image and builds[0].builder.context is None:
        history.remember(builds[0].cell.project.folder, builds[0].image.id)


def note_old_runtimes(builds: Sequence[Build]) -> None:
    pushed = [each for each in builds if any((f.id, f.status) == ("check.push", "pass") for f in each.findings)]
    if any(each.keeps_manifests and each.bake_options.compression == "zstd" for each in pushed):
        note(
            "The layers are zstd, which enroot before 4.0 and Apptainer before 1.4 cannot import. "
            "For those, build with --compression gzip, or use `imgtool export`."
        )


def _tag_of(build: Build, first: Build) -> str:
    """The first platform gets the cell's tag, and each other gets it with the platform's name added."""
    return build.tag if build is first else references.suffixed(build.tag, build.platform.name)


def _leave_untagged(images: dict[Build, Image], why: str) -> None:
    _say_not_moved({build: image for build, image in images.items() if build.ok}, why)
    for build, image in images.items():
        if not build.ok:
            finding = refusal(image, build.tag)
            build.findings.append(replace(finding, evidence={**finding.evidence, "reused": build.verification_reused}))


def _say_not_moved(images: dict[Build, Image], why: str) -> None:
    for build, image in images.items():
        message = f"{why}, so {build.tag} was not moved."
        evidence = {"image": image.id, "tag": None, "verified": build.probed, "reused": build.verification_reused}
        build.findings.append(Finding("check.build", "skip", None, "read", build.tag, message, None, evidence))


def _before_tagging(build: Build, image: Image, options: BuildOptions) -> Iterator[Finding]:
    id = "check.push"
    try:
        if options.push:
            _require_pushable(build, image)
        id = "check.sbom"
        if options.push or options.sbom_folder:
            build.sbom = _write_sbom(build, image, options.sbom_folder)
        id = "check.export"
        if path := options.export_path(build):
            yield image_file.export(build.daemon, image, path)
    except ToolError as error:
        yield Finding(id, "fail", None, "read", build.tag, error.cause, error.next_step)


def _require_pushable(build: Build, image: Image) -> None:
    if build.python_is_broken:
        raise ToolError(
            f"{build.tag} was not pushed, because no probe ran in the image.",
            "Fix what imports.python reports, so that any user can run Python. A waiver is not enough to push.",
        )
    publish.require_small_layers(
        build.registry, build.tag, _upload(build, image), build.cell.project.config.max_layer_gb
    )


def _upload(build: Build, image: Image) -> Upload:
    return Upload(build.platform, build.daemon, image, build.pushed_digest)


@console.doing("pushing the image.")
def _push(images: dict[Build, Image]) -> Finding:
    first = next(iter(images))
    finding = publish.push(first.registry, first.tag, [_upload(build, image) for build, image in images.items()])
    if finding.status == "fail":
        return finding
    unverified = [f"{each.platform.docker}: {_NOT_PROBED[each.verification]}" for each in images if not each.probed]
    return replace(finding, message=" ".join([finding.message, *unverified]))


def _tagged(build: Build, image: Image, tag: str) -> Finding:
    size = history.remembered(image.id, "size", lambda: build.daemon.unpacked_size(image))
    remark = f"It is {console.readable_size(size)} unpacked. {_NOT_PROBED.get(build.verification, '')}"
    finding = tagged(image, tag, build.probed, remark)
    more: dict[str, object] = {"reused": build.verification_reused, "verification": build.verification, "bytes": size}
    if build.sbom:
        more["sbom"] = str(build.sbom)
    return replace(finding, evidence={**finding.evidence, **more})


def _write_sbom(build: Build, image: Image, folder: Path | None) -> Path:
    def text_of(path: str) -> str:
        return (build.daemon.read_file(image, path) or b"").decode(errors="replace")

    name = build.name if folder else image.id.removeprefix("sha256:")
    repository = references.repository(build.cell.tag)
    packages, release = text_of(dpkg.STATUS_PATH), text_of("/usr/lib/os-release")
    try:
        path = (folder or store.cache_folder("sboms")).absolute() / f"{name}.cdx.json"
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ToolError(f"The SBOM cannot be written: {error}.", "Give --sbom a writable folder.") from error
    files.write(path, sbom.cyclonedx(build.plan, repository, image.id, packages, release))
    note(f"Wrote {path}")
    return path
