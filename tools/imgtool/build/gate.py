"""Exports, tags and pushes a cell's images, but only if every one of them passed. A failure moves no tag."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imgprobe import files
from imgprobe.errors import ToolError
from imgprobe.findings import Finding
from imgprobe.system import dpkg
from imgtool import console, publish, store
from imgtool.build import Build, BuildOptions, Planned, Verified
from imgtool.config import references
from imgtool.console import note
from imgtool.publish import Upload, image_file, refusal, sbom, tagged
from imgtool.publish.sources import InEngine
from imgtool.store import history

_NOT_PROBED = {
    "emulated": "It was audited, and some probes ran under emulation. Verify it on a machine with its CPU.",
    "audited": "It was only audited, and no probe ran in it. Verify it on a machine with its CPU.",
    "none": "No probe ran in it.",
}


@console.doing("exporting and tagging the image.")
def publish_cell(builds: Sequence[Verified], options: BuildOptions) -> None:
    # All that can be refused comes before the first tag moves.
    for build in builds:
        build.findings += _before_tagging(build, options)
        if not build.ok:
            _say_not_moved(builds, f"{build.findings[-1].id} failed")
            return

    # Docker pushes only what has the tag locally, so that moves first, and moves back if the push fails.
    with contextlib.ExitStack() as undoing:
        for build in builds:
            publish.move_tag(build.daemon, build.image, _tag_of(build, builds[0]), undoing)
        pushed = [_push(builds)] if options.push else []
        if any(finding.status == "fail" for finding in pushed):
            builds[-1].findings += pushed
            _say_not_moved(builds, "The push failed")
            return
        undoing.pop_all()

    for build in builds:
        build.findings.append(_tagged(build, _tag_of(build, builds[0])))
    builds[-1].findings += pushed
    if builds[0].builder.context is None:
        history.remember(builds[0].cell.project.folder, builds[0].image.id)


def note_old_runtimes(builds: Sequence[Planned]) -> None:
    pushed = [each for each in builds if any((f.id, f.status) == ("check.push", "pass") for f in each.findings)]
    if any(each.keeps_manifests and each.bake_options.compression == "zstd" for each in pushed):
        note(
            "The layers are zstd, which enroot before 4.0 and Apptainer before 1.4 cannot import. "
            "For those, build with --compression gzip, or use `imgtool export`."
        )


def _tag_of(build: Build, first: Build) -> str:
    """The first platform gets the cell's tag, and each other gets it with the platform's name added."""
    return build.tag if build is first else references.suffixed(build.tag, build.platform.name)


def leave_untagged(builds: Sequence[Verified]) -> None:
    _say_not_moved([build for build in builds if build.ok], "Another platform's image failed")
    for build in (each for each in builds if not each.ok):
        finding = refusal(build.image, build.tag)
        if build.builder.context is None:
            history.remember_failed(build.cell.project.folder, build.image.id)
        build.findings.append(replace(finding, evidence={**finding.evidence, "reused": build.verification_reused}))


def _say_not_moved(builds: Sequence[Verified], why: str) -> None:
    for build in builds:
        message = f"{why}, so {build.tag} was not moved."
        evidence = {"image": build.image.id, "tag": None, "verified": build.probed, "reused": build.verification_reused}
        build.findings.append(Finding("check.build", "skip", None, "read", build.tag, message, None, evidence))


def _before_tagging(build: Verified, options: BuildOptions) -> Iterator[Finding]:
    id = "check.push"
    try:
        if options.push:
            _require_pushable(build)
        id = "check.sbom"
        if options.push or options.sbom_folder:
            build.sbom = _write_sbom(build, options.sbom_folder)
        id = "check.export"
        if path := options.export_path(build):
            yield image_file.export(InEngine(build.daemon, build.image), path)
    except ToolError as error:
        yield Finding(id, "fail", None, "read", build.tag, error.cause, error.next_step)


def _require_pushable(build: Verified) -> None:
    if build.python_is_broken:
        raise ToolError(
            f"{build.tag} was not pushed, because no probe ran in the image.",
            "Fix what imports.python reports, so that any user can run Python. A waiver is not enough to push.",
        )
    publish.require_small_layers(build.registry, build.tag, _upload(build), build.cell.project.config.max_layer_gb)


def _upload(build: Verified) -> Upload:
    return Upload(build.platform, build.daemon, build.image, build.pushed_digest)


@console.doing("pushing the image.")
def _push(builds: Sequence[Verified]) -> Finding:
    finding = publish.push(builds[0].registry, builds[0].tag, list(map(_upload, builds)))
    if finding.status == "fail":
        return finding
    unverified = [f"{each.platform.docker}: {_NOT_PROBED[each.verification]}" for each in builds if not each.probed]
    return replace(finding, message=" ".join([finding.message, *unverified]))


def _tagged(build: Verified, tag: str) -> Finding:
    size = history.remembered(build.image.id, "size", lambda: build.daemon.unpacked_size(build.image))
    remark = f"It is {console.readable_size(size)} unpacked. {_NOT_PROBED.get(build.verification, '')}"
    finding = tagged(build.image, tag, build.probed, remark)
    more: dict[str, object] = {"reused": build.verification_reused, "verification": build.verification, "bytes": size}
    if build.sbom:
        more["sbom"] = str(build.sbom)
    return replace(finding, evidence={**finding.evidence, **more})


def _write_sbom(build: Verified, folder: Path | None) -> Path:
    def text_of(path: str) -> str:
        return (build.daemon.read_file(build.image, path) or b"").decode(errors="replace")

    name = build.name if folder else build.image.id.removeprefix("sha256:")
    repository = references.repository(build.cell.tag)
    packages, release = text_of(dpkg.STATUS_PATH), text_of("/usr/lib/os-release")
    try:
        path = (folder or store.cache_folder("sboms")).absolute() / f"{name}.cdx.json"
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ToolError(f"The SBOM cannot be written: {error}.", "Give --sbom a writable folder.") from error
    files.write(path, sbom.cyclonedx(build.plan, repository, build.image.id, packages, release))
    note(f"Wrote {path}")
    return path
