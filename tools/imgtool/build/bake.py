"""Runs the steps of a build with one log and their progress shown, and runs bake again where that can help."""

import contextlib
import functools
import itertools
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TextIO

from imgprobe.errors import MachineLacks
from imgprobe.findings import Finding
from imgprobe.report.grouping import abridged
from imgtool import ci, context, store
from imgtool.access import logins
from imgtool.build import Planned, grouped, reuse
from imgtool.build.progress import show, watch
from imgtool.config import references
from imgtool.console import note
from imgtool.context import Item
from imgtool.engine import ImageBuilder
from imgtool.engine.bakefile import BakeTarget, Options
from imgtool.engine.buildlog import STAGE_MARK, BuildStep, Progress
from imgtool.engine.buildx import Builder, BuildFailed
from imgtool.engine.daemon import Daemon, Image
from imgtool.layers import Baked, Order, StepFailed, with_options
from imgtool.plan import Layer, size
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


def bake_builds(builds: Sequence[Planned], buildx: ImageBuilder, debug: bool = False) -> dict[Planned, Baked]:
    """A build that fails gets a finding, and is left out of the result."""
    baked: dict[str, Baked] = {}
    for group in grouped(builds, lambda build: (build.builder, build.layers)):
        redact = _redactor([build.cell.project for build in group])
        contents = {x.name: _named(x) for build in group for x in build.plan.layers}
        with _opened(group, group[0].builder, buildx, redact, contents) as run:
            orders = [_order(build, run.targets[build.name]) for build in group]
            baked |= run.concluded(group[0].layers.make(orders, run))
            if debug and run.first_failure:
                from imgtool.build import debugging

                debugging.open_shell(*run.first_failure, group[0].daemon, run.bake)
    return {build: baked[build.name] for build in builds if build.name in baked}


def bake(
    images: Sequence[Bakeable], builder: Builder, buildx: ImageBuilder, redact: Callable[[str], str]
) -> dict[str, Baked]:
    with _opened(images, builder, buildx, redact, {}) as run:
        return run.concluded(run.bake(list(run.targets.values())))


def _named(layer: Layer) -> str:
    return abridged([f"{each.name} {each.version}" for each in sorted(layer.packages, key=size, reverse=True)], 3)


def _order(build: Planned, target: BakeTarget) -> Order:
    bases = functools.partial(reuse.base_ids, build)
    return Order(build.plan, target, build.builder.native[0], bases, build.caches, build.cache_key, build.registry)


@contextlib.contextmanager
def _opened(
    images: Sequence[Bakeable],
    builder: Builder,
    buildx: ImageBuilder,
    redact: Callable[[str], str],
    contents: Mapping[str, str],
) -> Iterator["_Run"]:
    log = store.new_log()
    note(f"Building. The whole log is {log}")
    with (
        tempfile.TemporaryDirectory(prefix="imgtool-") as scratch,
        log.open("w", 1, "utf-8") as file,
        ci.fold(f"Build {', '.join(image.name for image in images)}"),
    ):
        progress = functools.partial(Progress, redact=redact, contents=contents)
        yield _Run(images, Path(scratch), builder, buildx, progress, file)


class _OwnStepFailed(StepFailed):
    def __init__(self, error: StepFailed, progress: Progress, step: BuildStep) -> None:
        super().__init__(*error.args)
        self.failure = BuildFailed(replace(progress, steps={0: step}), ())


class _Run:
    def __init__(
        self,
        images: Sequence[Bakeable],
        scratch: Path,
        builder: Builder,
        buildx: ImageBuilder,
        new_progress: Callable[[], Progress],
        log: TextIO,
    ) -> None:
        self._images = {image.name: image for image in images}
        self._builder, self._buildx, self._new_progress, self._log = builder, buildx, new_progress, log
        self._started, self._own_steps, self._writing = time.monotonic(), new_progress(), threading.Lock()
        # The log has buildx's steps too, which it numbers from 1 in each run.
        self._numbers = itertools.count(10_000)
        self.targets = {image.name: _target(image, scratch) for image in images}
        self.first_failure: tuple[BakeTarget, BuildStep] | None = None

    def concluded(self, baked: dict[str, Baked]) -> dict[str, Baked]:
        if baked:
            note(f"Built in {time.monotonic() - self._started:.0f} s.")
        return baked

    def bake(self, targets: Sequence[BakeTarget]) -> dict[str, Baked]:
        """Build all in one run, and then again without each image that fails, since bake stops at the first failure."""
        baked, tries, runs = {}, Retries(note), [list(targets)] if targets else []
        while runs:
            targets, progress = runs.pop(0), self._new_progress()
            try:
                with watch(progress):
                    made = self._buildx.bake(self._builder, targets, progress, functools.partial(self._feed, progress))
            except BuildFailed as failure:
                said, images = failure.unmasked_tail, list(dict.fromkeys(_image_of(each.name) for each in targets))
                if "failed to push" in said and tries.wait_for_another(said, "The push failed"):
                    runs.insert(0, targets)
                elif failure.is_the_builders:
                    if not tries.wait(f"The builder failed: {failure.tail.splitlines()[-1]}"):
                        raise _builder_failure(self._builder, failure) from None
                    runs.insert(0, targets)
                elif (stage := failure.damaged_stage) and stage not in targets[0].options.afresh:
                    note(f"A cancelled build damaged BuildKit's cache, so running the stage {stage} again.")
                    runs.insert(0, [with_options(x, afresh=(*x.options.afresh, stage)) for x in targets])
                elif failure.target is None and len(images) > 1:
                    runs += [[each for each in targets if _image_of(each.name) == image] for image in images]
                else:
                    failed = _image_of(failure.target or images[0])
                    self._fail(failed, failure, next((x for x in targets if x.name == failure.target), None))
                    if others := [each for each in targets if _image_of(each.name) != failed]:
                        runs.append(others)
            else:
                errors = [x.error for x in progress.steps.values() if x.error and "exporting cache" in x.title]
                for name, metadata in made.items():
                    baked[name] = Baked(metadata, _stages_that_ran(progress))
                    if errors:
                        self.warn_of_cache(_image_of(name), errors[0])
        return baked

    def _feed(self, progress: Progress, line: str) -> None:
        with self._writing:
            print(progress.masked_line(line), file=self._log)
            if step := progress.feed(line):
                show(progress, step)

    @contextlib.contextmanager
    def step(self, stage: str, title: str) -> Iterator[Callable[[str], None]]:
        number, started = next(self._numbers), time.monotonic()

        def say(text: str) -> None:
            self._feed(self._own_steps, f"#{number} {text}")

        say(f"[{stage} 1/1] {title}")
        try:
            yield lambda line: say(f"{time.monotonic() - started:.3f} {line}")
        except StepFailed as error:
            say(f"ERROR: {' '.join(str(error).split())}")
            raise _OwnStepFailed(error, self._own_steps, self._own_steps.steps[number]) from error
        say(f"DONE {time.monotonic() - started:.1f}s")

    def waiting(self) -> AbstractContextManager[None]:
        return watch(self._own_steps)

    def fail(self, image: str, error: StepFailed) -> None:
        assert isinstance(error, _OwnStepFailed)
        self._fail(image, error.failure)

    def _fail(self, name: str, failure: BuildFailed, target: BakeTarget | None = None) -> None:
        image = self._images[name]
        note("\n  | ".join([f"The end of the log of {failure.step}:", *failure.tail.splitlines()]))
        evidence = {"step": failure.step, "log": failure.tail, "log_file": self._log.name}
        message = f"{failure.step} failed."
        if failure.compiler_error:
            message += f" The compiler's first error was: {failure.compiler_error}"
        if failure.failed_step and not self.first_failure:
            self.first_failure = (target or self.targets[name], failure.failed_step)
        image.findings.append(
            Finding("check.build", "fail", None, "read", image.tag, message, failure.remedy, evidence)
        )

    def warn_of_cache(self, image: str, cause: str) -> None:
        found = self._images[image].findings
        if not any(each.id == "check.cache" for each in found):
            remedy = "Check --cache-to, and `docker login`. The image itself is not affected."
            message = f"A cache was not written: {self._own_steps.redact(cause)}"
            found.append(Finding("check.cache", "warn", None, "read", self._images[image].tag, message, remedy))


def _image_of(target: str) -> str:
    return target.partition(STAGE_MARK)[0]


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


def _builder_failure(builder: Builder, failure: BuildFailed) -> MachineLacks:
    return MachineLacks(
        f"The builder {builder.name} stopped answering: {failure.tail.splitlines()[-1]}",
        "Check that Docker runs and has memory, restart it, and build again. Steps that finished are cached.",
    )


def _stages_that_ran(progress: Progress) -> set[str]:
    """A step of the config counts as a stage, under its key."""
    ran = set()
    for step in progress.steps.values():
        if step.state == "done" and step.stage and "] RUN " in step.title:
            key = re.search(r"/step/run '?(steps\.\w+\[\d+\])", step.title)
            ran.add(key[1] if key else step.stage)
    return ran
