"""Runs buildx bake with its progress shown, and runs it again where that can help."""

import re
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol, TextIO

from imgprobe.errors import MachineLacks
from imgprobe.findings import Finding
from imgtool import ci, context, store
from imgtool.access import logins
from imgtool.build import Planned, grouped
from imgtool.build.progress import watch
from imgtool.config import references
from imgtool.console import note
from imgtool.context import Item
from imgtool.engine.bakefile import BakeTarget, Options
from imgtool.engine.buildlog import Progress
from imgtool.engine.buildx import Builder, BuildFailed, Buildx
from imgtool.engine.daemon import Daemon, Image
from imgtool.project import Project
from imgtool.registry.errors import Retries
from imgtool.store import history


class Bakeable(Protocol):
    """`Planned` is one, and the layer that `patch IMAGE` adds is another."""

    files: Mapping[str, Item]
    bake_options: Options
    findings: list[Finding]

    @property
    def name(self) -> str: ...

    @property
    def tag(self) -> str: ...


class Baked(NamedTuple):
    image_ids: Sequence[str]
    """The image has one of these ids."""
    stages_that_ran: Collection[str]


def bake_builds(builds: Sequence[Planned], buildx: Buildx) -> dict[Planned, Baked]:
    """A build that fails gets a finding, and is left out of the result."""
    baked: dict[str, Baked] = {}
    for group in grouped(builds, lambda build: build.builder):
        baked |= bake(group, group[0].builder, buildx, _redactor([build.cell.project for build in group]))
    return {build: baked[build.name] for build in builds if build.name in baked}


def bake(
    images: Sequence[Bakeable], builder: Builder, buildx: Buildx, redact: Callable[[str], str]
) -> dict[str, Baked]:
    """Build all in one run, and then again without each that fails, since bake stops them all at the first failure."""
    log, started = store.new_log(), time.monotonic()
    note(f"Building. The whole log is {log}")
    by_name, baked = {image.name: image for image in images}, dict[str, Baked]()
    tries = Retries(note)
    with tempfile.TemporaryDirectory(prefix="imgtool-") as scratch, log.open("w", 1, "utf-8") as file:
        runs = [[_target(image, Path(scratch)) for image in images]]
        while runs:
            targets, progress = runs.pop(0), Progress(redact=redact)
            try:
                made = _bake_once(buildx, builder, targets, progress, file)
            except BuildFailed as failure:
                said = failure.unmasked_tail
                if "failed to push" in said and tries.wait_for_another(said, "The push failed"):
                    runs.insert(0, targets)
                elif failure.is_the_builders:
                    if not tries.wait(f"The builder failed: {failure.tail.splitlines()[-1]}"):
                        raise _builder_failure(builder, failure) from None
                    runs.insert(0, targets)
                elif (stage := failure.damaged_stage) and stage not in targets[0].options.afresh:
                    note(f"A cancelled build damaged BuildKit's cache, so running the stage {stage} again.")
                    runs.insert(0, [_afresh(target, stage) for target in targets])
                elif failure.target is None:
                    runs += [[target] for target in targets]
                else:
                    failed = by_name[failure.target]
                    failed.findings.append(_failed(failure, failed.tag, log))
                    if others := [target for target in targets if target.name != failure.target]:
                        runs.append(others)
            else:
                for name, ids in made.items():
                    baked[name] = Baked(ids, _stages_that_ran(progress))
                    by_name[name].findings += _cache_warnings(progress, by_name[name].tag)
    if baked:
        note(f"Built in {time.monotonic() - started:.0f} s.")
    return baked


def find_built(daemon: Daemon, ids: Sequence[str]) -> Image:
    if image := next(filter(None, map(daemon.image, ids)), None):
        history.record(image.id)
        return image
    raise MachineLacks(
        "The build ended, but its image is not in the Docker daemon.",
        "Check that DOCKER_HOST and the Docker context name the same daemon.",
    )


def _redactor(projects: Sequence[Project]) -> Callable[[str], str]:
    accesses = [
        replace(each.access, other_secrets=tuple(logins.secret_values(each.folder, each.config))) for each in projects
    ]

    def redact(line: str) -> str:
        for access in accesses:
            line = access.redact(line)
        return line

    return redact


def _target(image: Bakeable, scratch: Path) -> BakeTarget:
    # BuildKit remembers a context by its folder's name, and then transfers only what changed.
    folder = scratch / f"imgtool-{references.repository(image.tag).rpartition('/')[2]}-{image.name}"
    context.write(image.files, folder)
    return BakeTarget(image.name, folder, image.bake_options)


def _afresh(target: BakeTarget, stage: str) -> BakeTarget:
    return replace(target, options=replace(target.options, afresh=(*target.options.afresh, stage)))


def _bake_once(
    buildx: Buildx,
    builder: Builder,
    targets: Sequence[BakeTarget],
    progress: Progress,
    log: TextIO,
) -> dict[str, list[str]]:
    with ci.fold(f"Build {', '.join(target.name for target in targets)}"), watch(progress) as show:

        def on_line(line: str) -> None:
            print(progress.masked_line(line), file=log)
            if step := progress.feed(line):
                show(step)

        return buildx.bake(builder, targets, progress, on_line)


def _builder_failure(builder: Builder, failure: BuildFailed) -> MachineLacks:
    return MachineLacks(
        f"The builder {builder.name} stopped answering: {failure.tail.splitlines()[-1]}",
        "Check that Docker runs and has memory, restart it, and build again. Steps that finished are cached.",
    )


def _failed(failure: BuildFailed, tag: str, log: Path) -> Finding:
    note("\n  | ".join([f"The end of the log of {failure.step}:", *failure.tail.splitlines()]))
    evidence = {"step": failure.step, "log": failure.tail, "log_file": str(log)}
    return Finding("check.build", "fail", None, "read", tag, f"{failure.step} failed.", failure.remedy, evidence)


def _stages_that_ran(progress: Progress) -> set[str]:
    """A step of the config counts as a stage, under its key."""
    ran = set()
    for step in progress.steps.values():
        if step.state == "done" and step.stage and "] RUN " in step.title:
            key = re.search(r"/step/run '?(steps\.\w+\[\d+\])", step.title)
            ran.add(key[1] if key else step.stage)
    return ran


def _cache_warnings(progress: Progress, tag: str) -> list[Finding]:
    errors = [step.error for step in progress.steps.values() if step.error and "exporting cache" in step.title]
    if not errors:
        return []
    remedy = "Check --cache-to, and `docker login`. The image itself is not affected."
    message = f"A cache was not written: {progress.redact(errors[0])}"
    return [Finding("check.cache", "warn", None, "read", tag, message, remedy)]
