"""What `build` and `patch IMAGE` share: build contexts with their progress shown, and tag only what passed."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from imgprobe import findings
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool import resources
from imgtool.ci import github
from imgtool.console import build_progress, note
from imgtool.engine.bakefile import BakeTarget, Options
from imgtool.engine.builders import Builder
from imgtool.engine.buildlog import Progress
from imgtool.engine.buildx import BuildFailed, Buildx
from imgtool.engine.daemon import Daemon, Image
from imgtool.engine.retries import Retries
from imgtool.image import references
from imgtool.project import context, history
from imgtool.project.context import Item

_LOGS_KEPT = 20


@dataclass(frozen=True)
class Order:
    tag: str
    files: Mapping[str, Item]
    options: Options


@dataclass
class Outcome:
    ids: Sequence[str] = ()
    """Those that the image may go by. There are none if the build failed."""
    problem: Finding | None = None


def build(builder: Builder, orders: Mapping[str, Order], redact: Callable[[str], str]) -> dict[str, Outcome]:
    """In one bake run, and then again without each that fails, since bake stops them all at the first failure."""
    log, started = _new_log(), time.monotonic()
    note(f"Building. The whole log is {log}")
    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory(prefix="imgtool-") as scratch, log.open("w", 1, "utf-8") as file:
        runs = [[_target(name, order, Path(scratch)) for name, order in orders.items()]]
        tries = Retries(note)
        while runs:
            targets, progress = runs.pop(0), Progress()
            try:
                made = _bake(builder, targets, progress, file, redact)
            except BuildFailed as failure:
                if "failed to push" in failure.tail and tries.wait_for_another(failure.tail, "The push failed"):
                    runs.insert(0, targets)
                elif (stage := failure.damaged_stage) and stage not in targets[0].options.afresh:
                    note(f"A cancelled build damaged BuildKit's cache, so running the stage {stage} again.")
                    runs.insert(0, [_afresh(target, stage) for target in targets])
                elif failure.target is None:
                    runs += [[target] for target in targets]
                else:
                    outcomes[failure.target] = Outcome(problem=_failed(failure, orders[failure.target].tag, log))
                    runs += filter(None, [[target for target in targets if target.name != failure.target]])
            else:
                outcomes.update({name: Outcome(ids, _uncached(progress, orders[name])) for name, ids in made.items()})
    if any(outcome.ids for outcome in outcomes.values()):
        note(f"Built in {time.monotonic() - started:.0f} s.")
    return outcomes


def find_built(daemon: Daemon, ids: Sequence[str]) -> Image:
    for id in ids:
        with contextlib.suppress(BadInput):
            image = daemon.find_image(id)
            history.record(image.id)
            return image
    raise MachineLacks(
        "The build ended, but its image is not in the engine.", "Check that DOCKER_HOST names one engine."
    )


def tag_if_passed(daemon: Daemon, image: Image, tag: str, found: Sequence[Finding], verified: bool) -> Finding:
    short, passed = image.id.removeprefix("sha256:")[:12], findings.ok(found)
    evidence = {"image": image.id, "tag": tag if passed else None, "verified": verified and passed}
    if passed:
        daemon.tag(image, tag)
        history.record(image.id, tag)
        message = f"Image {short} is tagged {tag}{'' if verified else ', and no probe ran in it'}."
        return Finding("check.build", "pass", None, "read", tag, message, None, evidence)
    remedy = f"Fix the failures and try again. `docker run --rm -it {short}` opens it; `docker rmi {short}` removes it."
    return Finding(
        "check.build", "fail", None, "read", tag, f"Image {short} failed, so {tag} was not moved.", remedy, evidence
    )


def _target(name: str, order: Order, scratch: Path) -> BakeTarget:
    # BuildKit remembers a context by its folder's name, and then transfers only what changed.
    folder = scratch / f"imgtool-{references.repository(order.tag).rpartition('/')[2]}-{name}"
    context.write(order.files, folder)
    return BakeTarget(name, folder, order.options)


def _afresh(target: BakeTarget, stage: str) -> BakeTarget:
    return replace(target, options=replace(target.options, afresh=(*target.options.afresh, stage)))


def _bake(
    builder: Builder, targets: Sequence[BakeTarget], progress: Progress, log: TextIO, redact: Callable[[str], str]
) -> dict[str, list[str]]:
    with github.fold(f"Build {', '.join(target.name for target in targets)}"), build_progress.watch(progress) as show:

        def on_line(raw: str) -> None:
            print(line := redact(raw), file=log)
            if step := progress.feed(line):
                show(step)

        return Buildx().bake(builder, targets, progress, on_line)


def _failed(failure: BuildFailed, tag: str, log: Path) -> Finding:
    note("\n  | ".join([f"The end of the log of {failure.step}:", *failure.tail.splitlines()]))
    evidence = {"step": failure.step, "log": failure.tail, "log_file": str(log)}
    return Finding("check.build", "fail", None, "read", tag, f"{failure.step} failed.", failure.remedy, evidence)


def _uncached(progress: Progress, order: Order) -> Finding | None:
    errors = [step.error for step in progress.steps.values() if step.error and "exporting cache" in step.title]
    if not errors:
        return None
    remedy = "Check --cache-to, and `docker login`. The image itself is sound."
    return Finding("check.cache", "warn", None, "read", order.tag, f"A cache was not written: {errors[0]}", remedy)


def _new_log() -> Path:
    folder = resources.cache_folder("logs")
    for old in sorted(folder.glob("*.log"))[:-_LOGS_KEPT]:
        old.unlink(missing_ok=True)
    prefix = time.strftime("%Y%m%d-%H%M%S-")
    with tempfile.NamedTemporaryFile(dir=folder, prefix=prefix, suffix=".log", delete=False) as file:
        return Path(file.name)
