"""The `build` command: check, plan and build every image, and then take each cell through the gate."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from imgprobe import findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool.cli import cells, finishing, gate, placing, planning, publishing
from imgtool.cli.cells import Job
from imgtool.cli.finishing import Built, Finish
from imgtool.cli.placing import Place
from imgtool.config import secrets
from imgtool.console import note
from imgtool.console.conclusion import conclude_each
from imgtool.engine import builders, disk
from imgtool.engine.daemon import connect
from imgtool.image import references
from imgtool.locks.indexes import Access
from imgtool.plan.caches import Caches
from imgtool.plan.model import Plan


@dataclass(frozen=True)
class Flags:
    network: str | None
    min_free_gb: float | None
    builders: Sequence[str]
    caches: Caches
    only: Sequence[str] | None
    """Cells of the matrix, or empty for all. None leaves the matrix aside."""
    finish: Finish


def build(project_flags: planning.Flags, flags: Flags, as_json: bool) -> int:
    if flags.finish.push and not flags.finish.verify:
        raise BadInput("--push publishes only what was verified.", "Leave out --no-verify, or use `docker push`.")
    named = builders.parse(flags.builders)
    chosen = cells.plain(project_flags) if flags.only is None else cells.of_matrix(project_flags, flags.only)
    with connect() as daemon, contextlib.ExitStack() as stack:
        machine = daemon.machine()
        chosen = [replace(cell, platforms=planning.platforms_of(cell.project.config, machine)) for cell in chosen]
        jobs = cells.jobs(chosen)
        found = {job.name: list(job.checked) for job in jobs}
        if len(wanted := _sound(jobs, found)) < len(jobs):
            note("A lock that cannot work is not built. A finding can be waived in the config.")
        places = placing.places(daemon, machine, (job.cell for job in wanted), named, stack)
        if flags.caches.written:
            placing.require_cache_export(places.values())
        if flags.finish.push:
            publishing.require_access(chosen)

        prepared = {job.name: _prepare(job, places[job.platform], flags) for job in wanted}
        for job in wanted if flags.finish.push else ():
            found[job.name] += publishing.foreseen(job.cell, prepared[job.name][0])
        wanted = _sound(wanted, found)
        shares = {place: [job for job in wanted if places[job.platform] is place] for place in places.values()}
        for place, share in shares.items():
            disk.check(place.daemon, [prepared[x.name][0] for x in share if place.builder.in_engine], flags.min_free_gb)

        built: dict[str, list[Built]] = {}
        for place, share in (item for item in shares.items() if item[1]):
            redact = functools.partial(_redact, [_access(job) for job in share])
            outcomes = gate.build(place.builder, {job.name: prepared[job.name][1] for job in share}, redact)
            for job in share:
                each = Built(job, place, prepared[job.name][0], outcomes[job.name])
                built.setdefault(job.cell.name, []).append(each)
        for images in built.values():
            for name, more in finishing.finish(images, flags.finish).items():
                found[name] += more
    return conclude_each(cells.reports(jobs, found), as_json)


def _sound(jobs: Sequence[Job], found: Mapping[str, Sequence[Finding]]) -> list[Job]:
    """A cell is built for all of its platforms or for none."""
    failed = {job.cell.name for job in jobs if not findings.ok(found[job.name])}
    return [job for job in jobs if job.cell.name not in failed]


def _access(job: Job) -> Access:
    project = job.cell.project
    return replace(project.access, other_secrets=tuple(secrets.values(project.folder, project.config)))


def _redact(accesses: Sequence[Access], line: str) -> str:
    return functools.reduce(lambda text, access: access.redact(text), accesses, line)


def _prepare(job: Job, place: Place, flags: Flags) -> tuple[Plan, gate.Order]:
    cell, push = job.cell, flags.finish.push
    cross = job.platform not in place.builder.native
    plan, files, absent = planning.context_of(cell.project, cell.arch, job.resolved, cross)
    if absent:
        raise BadInput(
            f"These local packages have no pyproject.toml or setup.py: {', '.join(absent)}.",
            "Run `git submodule update --init --recursive`, and see that .dockerignore does not hide them.",
        )
    if push and not place.keeps_manifests:
        note("This engine does not use the containerd image store, so it will push gzip, and no provenance.")
    options = replace(
        job.options(plan, flags.network, flags.caches),
        # It holds the time, so with it no two builds have the same digest.
        provenance=push and place.keeps_manifests,
        repository=references.repository(cell.tag) if push and not place.builder.in_engine else None,
    )
    return plan, gate.Order(cell.tag, files, options)
