"""What follows a cell's build: verify each of its images, and only if all pass, tag and publish them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgprobe import findings
from imgprobe.findings import Finding
from imgtool import resources
from imgtool.cli import gate, proving, publishing
from imgtool.cli.cells import Job
from imgtool.cli.placing import Place
from imgtool.cli.publishing import Part
from imgtool.config import waivers
from imgtool.console import note
from imgtool.engine.daemon import Image
from imgtool.image import references, sbom
from imgtool.image.registry import Registry, RegistryFailed
from imgtool.plan.model import Plan
from imgtool.project import history


@dataclass(frozen=True)
class Finish:
    verify: bool
    reverify: bool
    timeout: int
    push: bool
    sbom: Path | None


@dataclass(frozen=True)
class Built:
    job: Job
    place: Place
    plan: Plan
    outcome: gate.Outcome


def finish(built: Sequence[Built], flags: Finish) -> dict[str, list[Finding]]:
    """`built` is one cell's. Returns the findings by job."""
    cell = built[0].job.cell
    built = sorted(built, key=lambda each: cell.platforms.index(each.job.platform))
    found = {each.job.name: list(filter(None, [each.outcome.problem])) for each in built}
    proven = []
    for each in (x for x in built if x.outcome.ids):
        try:
            part = _fetched(each, flags.push)
        except RegistryFailed as error:
            found[each.job.name] += [
                Finding("check.push", "fail", None, "read", cell.tag, error.cause, error.next_step)
            ]
            continue
        if flags.verify:
            proof = proving.prove(each.place.daemon, part.image, cell.arch, flags.timeout, flags.reverify, each.plan)
        else:
            proof = proving.unproven(each.place.daemon, part.image)
        found[each.job.name] += waivers.apply(proof.findings, cell.project.config.waive)
        proven.append((each, part, proof))

    everything = [finding for some in found.values() for finding in some]
    for each, part, proof in proven:
        own = found[each.job.name]
        if findings.ok(own) and not findings.ok(everything):
            message = f"Another platform's image failed, so {cell.tag} was not moved."
            own.append(Finding("check.build", "skip", None, "read", cell.tag, message, None, {"image": part.image.id}))
            continue
        tag = cell.tag if each is built[0] else references.suffixed(cell.tag, part.platform.name)
        with publishing.holding(tag):
            outcome = gate.tag_if_passed(each.place.daemon, part.image, tag, own, proof.probed)
        more: dict[str, object] = {"reused": proof.reused}
        if findings.ok(own) and (flags.push or flags.sbom):
            more["sbom"] = str(_write_sbom(each, part.image, flags.sbom))
        own.append(replace(outcome, evidence={**outcome.evidence, **more}))

    if findings.ok(everything):
        if built[0].place.builder.context is None:
            history.remember(cell.project.folder, proven[0][1].image.id)
        if flags.push and any(proof.no_python for _, _, proof in proven):
            message = f"{cell.tag} was not pushed, because no probe ran in the image."
            remedy = "Fix what imports.python reports, so that any user can run Python. A waiver is not enough to push."
            found[built[-1].job.name].append(Finding("check.push", "fail", None, "read", cell.tag, message, remedy))
        elif flags.push:
            found[built[-1].job.name].append(publishing.publish(cell, [part for _, part, _ in proven]))
    return found


def _fetched(built: Built, push: bool) -> Part:
    """A builder outside any engine has pushed by digest, and what is verified is that digest."""
    ids, pushed = list(built.outcome.ids), None
    if push and not built.place.builder.in_engine:
        pushed = ids[0]
        ids = [f"{references.repository(built.job.cell.tag)}@{pushed}"]
        note(f"Pulling {ids[0]}, to verify it.")
        Registry(note).pull(ids[0], built.job.platform)
    return Part(built.job.platform, built.place, gate.find_built(built.place.daemon, ids), pushed)


def _write_sbom(built: Built, image: Image, folder: Path | None) -> Path:
    texts = (built.place.daemon.read_file(image, x) for x in ("/var/lib/dpkg/status", "/usr/lib/os-release"))
    status, release = ((each or b"").decode(errors="replace") for each in texts)
    name = built.job.name if folder else image.id.removeprefix("sha256:")
    path = (folder or resources.cache_folder("sboms")).absolute() / f"{name}.cdx.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(sbom.cyclonedx(built.plan, references.repository(built.job.cell.tag), image.id, status, release))
    note(f"Wrote {path}")
    return path
