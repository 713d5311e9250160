"""Tags and pushes a cell's images, but only if every one of them passed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from imgprobe.findings import Finding
from imgtool import resources
from imgtool.console import note
from imgtool.engine.daemon import Image
from imgtool.image import references, sbom
from imgtool.pipeline.build_record import Build, BuildOptions
from imgtool.project import history
from imgtool.publish.push import Upload, push
from imgtool.publish.tag import tag_if_passed


def tag_cell(builds: Sequence[Build], options: BuildOptions) -> None:
    """The first platform gets the cell's tag, and each other gets it with the platform's name added."""
    first = builds[0]
    cell = first.cell
    all_passed = all(build.ok for build in builds)
    for build in builds:
        if build.image is None:
            continue
        if build.ok and not all_passed:
            message = f"Another platform's image failed, so {cell.tag} was not moved."
            evidence = {"image": build.image.id}
            build.findings.append(Finding("check.build", "skip", None, "read", cell.tag, message, None, evidence))
            continue
        tag = cell.tag if build is first else references.suffixed(cell.tag, build.platform.name)
        finding = tag_if_passed(build.daemon, build.image, tag, build.findings, build.probed)
        more: dict[str, object] = {"reused": build.verification_reused}
        if all_passed and (options.push or options.sbom_folder):
            more["sbom"] = str(_write_sbom(build, build.image, options.sbom_folder))
        build.findings.append(replace(finding, evidence={**finding.evidence, **more}))
    if all_passed and first.image and first.builder.context is None:
        history.remember(cell.project.folder, first.image.id)


def push_cell(builds: Sequence[Build]) -> None:
    if not all(build.ok for build in builds):
        return
    cell = builds[0].cell
    if any(build.python_is_broken for build in builds):
        message = f"{cell.tag} was not pushed, because no probe ran in the image."
        remedy = "Fix what imports.python reports, so that any user can run Python. A waiver is not enough to push."
        finding = Finding("check.push", "fail", None, "read", cell.tag, message, remedy)
    else:
        uploads = [Upload(each.platform, each.daemon, each.image, each.pushed_digest) for each in builds if each.image]
        finding = push(cell.tag, uploads, cell.project.config.max_layer_gb)
    builds[-1].findings.append(finding)


def _write_sbom(build: Build, image: Image, folder: Path | None) -> Path:
    def text_of(path: str) -> str:
        return (build.daemon.read_file(image, path) or b"").decode(errors="replace")

    name = build.name if folder else image.id.removeprefix("sha256:")
    path = (folder or resources.cache_folder("sboms")).absolute() / f"{name}.cdx.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    repository = references.repository(build.cell.tag)
    packages, release = text_of("/var/lib/dpkg/status"), text_of("/usr/lib/os-release")
    path.write_text(sbom.cyclonedx(build.plan, repository, image.id, packages, release))
    note(f"Wrote {path}")
    return path
