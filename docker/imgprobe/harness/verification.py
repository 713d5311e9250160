"""Finds the venvs and the targets, runs the probes, and gathers the findings."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from imgprobe import arch, declarations, known_errors, probe_list, recipes, stored_commands, waivers
from imgprobe.audit.settlement import settle
from imgprobe.audit.tree import SCRATCH_PREFIX
from imgprobe.declarations import Declarations
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.gpus import BY_ARCH, Gpu
from imgprobe.harness import node_findings, reuse
from imgprobe.harness.nodes import NodePlace
from imgprobe.harness.runner import Runner
from imgprobe.harness.schedule import Schedule, place_command
from imgprobe.harness.simulated_schedule import SimulatedSchedule, as_named
from imgprobe.manifest import Manifest, source_digests
from imgprobe.manifest import read as read_manifest
from imgprobe.probe_list import DEFAULT_TIMEOUT, Probe
from imgprobe.report import identity
from imgprobe.report.progress import Watcher
from imgprobe.stored_commands import StoredCommand
from imgprobe.system import child, venvs
from imgprobe.system.devices import Devices, detect
from imgprobe.system.venvs import Venv

_MOST_JOBS = 4
MOST_RANKS = 16


@dataclass(frozen=True)
class Request:
    venvs: tuple[str, ...] = ()
    """These are folders. With none, the manifest's venvs and those in the usual places are verified."""
    arch: str | None = None
    probes: tuple[str, ...] = ()
    require_gpu: bool = False
    timeout: float = DEFAULT_TIMEOUT
    everywhere: bool = False
    image_config: dict[str, Any] | None = None
    """The audit reads this, which has the fields of an ImageConfig."""
    recipes: tuple[str, ...] = ()
    ranks: int | None = None
    """How many GPUs work together, or with no GPU how many CPU processes. With None, every GPU."""
    commands: tuple[StoredCommand, ...] = ()
    folder: str = "."
    """The commands run in this folder."""
    declarations: Declarations = field(default_factory=Declarations)
    image: str | None = None
    """The image that a launcher started this container from, which the report is then tied to."""
    nodes: int = 1
    """Slurm starts the request once on each of this many nodes."""
    changeable: reuse.Changeable | None = None
    """If this is given, earlier results may be reused, and the new ones are sent back."""


def validate(request: Request) -> None:
    """Raises for what is wrong whatever the machine."""
    chosen = probe_list.select(request.probes)
    recipes.select(request.recipes)
    if request.recipes and probe_list.MEGATRON not in chosen and probe_list.SIMULATE not in chosen:
        raise BadInput("Recipes belong to the probe `megatron`, which was left out.", "Add --probe megatron.")
    if request.nodes > 1 and probe_list.NODE not in chosen and probe_list.MEGATRON not in chosen:
        raise BadInput("Only the probes `node` and `megatron` run across nodes.", "Add one, or leave out --nodes.")
    if request.ranks is not None and not 1 <= request.ranks <= MOST_RANKS:
        raise BadInput(f"There cannot be {request.ranks} ranks on one node.", f"Give --ranks 1 to {MOST_RANKS}.")


def verify_here(request: Request, watcher: Watcher) -> list[Finding]:
    """Verifies the image or machine that this runs in, adding the commands and declarations stored in it."""
    commands = {command.name: command for command in (*stored_commands.stored(), *request.commands)}
    recorded = read_manifest()
    # What an image records is about its own venvs, and not about another that is named inside it.
    named = set(venvs.find(request.venvs))
    declared, waived = request.declarations, []
    if named <= set(recorded.venvs if recorded else ()):
        declared, waived = declarations.stored().extended(declared), waivers.stored()
    request = replace(request, commands=tuple(commands.values()), declarations=declared)
    found = waivers.apply(verify(request, recorded, detect(), watcher), waived)
    is_export = not request.venvs and not request.image_config and source_digests()
    if request.image or is_export:
        return [identity.of_this_container(request.image or "this exported image"), *found]
    return found


def verify(request: Request, manifest: Manifest | None, devices: Devices, watcher: Watcher) -> list[Finding]:
    validate(request)
    chosen = probe_list.select(request.probes)
    if request.require_gpu and not devices.present:
        known = known_errors.recognise(devices.why_none)
        raise MachineLacks(
            f"A GPU is required, but {devices.why_none}.{f' {known.cause}' if known else ''}",
            known.remedy if known else "Run this on a GPU node, with its GPUs passed in, or leave out --require-gpu.",
        )
    gpus = _targets(request, manifest, devices)
    schedule = Schedule(gpus, devices, request.ranks)
    if request.require_gpu:
        _require_gpus(schedule)

    environments, findings = _environments(request, manifest)
    findings += _mismatches(gpus, manifest, devices)
    if request.nodes > 1:
        place = NodePlace.in_this_job(request.nodes)
        schedule.add_across_nodes(place, chosen, environments)
        if place.index:
            # The image is the same on every node, so only the first runs the other probes.
            chosen = [probe for probe in chosen if probe is probe_list.NODE]
    for probe in chosen:
        findings += _add(schedule, probe, request, environments, manifest)

    simulated = _simulated_schedule(request, schedule.absent if probe_list.SIMULATE in chosen else [], environments)
    if simulated.gpus and probe_list.IMPORTS not in chosen:
        # What imports with no GPU shows which packages to import with one.
        findings += _add(schedule, probe_list.IMPORTS, request, environments, manifest)

    def audit() -> list[Finding]:
        # The whole file system is audited only where it is known to be an image's.
        whole = request.everywhere or (manifest and not request.venvs)
        roots = [] if whole else [venv.root for venv in environments]
        return _audit(request, roots, gpus) if probe_list.AUDIT in chosen and (whole or roots) else []

    with _reusing(request.changeable, watcher):
        ran = _settle_statements(_run(schedule, simulated, audit, request.timeout, watcher), len(environments) > 1)
    findings += schedule.skipped + settle([f for f in ran if f.probe != "imports" or probe_list.IMPORTS in chosen])
    if request.probes and probe_list.SIMULATE in chosen and all(finding.probe != "simulate" for finding in findings):
        why = "no venv has torch, and no command is marked `gpu`" if simulated.gpus else "every target GPU is present"
        message = f"There is nothing to simulate, because {why}."
        findings.append(Finding("simulate.start", "skip", None, "read", "simulator", message, None, {"lacks": message}))
    if simulated.gpus and not simulated.commands:
        findings.append(_no_job())
    if request.require_gpu and schedule.alone and all(finding.level != "ran-on-gpu" for finding in findings):
        remedy = "See why its steps were skipped; running kernels needs torch in the venv."
        findings.append(Finding("check.gpu", "fail", None, "read", "GPU", "Nothing ran on the required GPU.", remedy))
    order = {probe.name: index for index, probe in enumerate(probe_list.PROBES)}
    return sorted(findings, key=lambda f: (order.get(f.probe, -1), f.subject, f.status == "skip"))


def _settle_statements(findings: Sequence[Finding], several_venvs: bool) -> list[Finding]:
    """An import statement of the project's is at fault only if it works in no venv, and with no simulated GPU."""
    with_gpu = [each for each in findings if each.id == "simulate.imports.statement"]
    faults = [each for each in findings if each.id == "imports.statement" and each.status in ("warn", "fail")]
    tried = [each for each in findings if each.id == "imports.project"]
    settled = []
    for finding in findings:
        alike = [each for each in faults if each.subject == finding.subject]
        if finding in faults:
            having = [each for each in tried if finding.details.package in each.details.modules]
            if {each.subject for each in having} - {each.details.venv for each in alike}:
                finding = replace(finding, status="skip", message=f"{finding.message} It may be for another venv.")
            elif any(each.subject == finding.subject and each.status == "pass" for each in with_gpu):
                finding = replace(finding, status="skip", message=f"{finding.message} It works with a simulated GPU.")
            elif finding is not alike[0]:
                continue
        elif (finding in with_gpu and finding.status != "pass" and alike) or (
            finding.id == "imports.optional" and several_venvs
        ):
            continue
        settled.append(finding)
    return settled


def _no_job() -> Finding:
    message = "No training job of the project's was simulated, so nothing shows that yours starts or fits in memory."
    remedy = 'Add this to the config: commands.train = { run = "python train.py", gpu = true, steps = 3 }'
    return Finding("simulate.job", "skip", None, "read", "config", message, remedy, {"lacks": message})


def _require_gpus(schedule: Schedule) -> None:
    if not schedule.present:
        first = schedule.devices.present[0]
        raise MachineLacks(
            f"A target GPU is required, but this machine's {first.name} is {first.arch}, "
            f"and the targets are {', '.join(gpu.arch for gpu in schedule.gpus)}.",
            "Run this on one of those, or name this GPU with --arch.",
        )
    if (most := max(len(schedule.having(gpu)) for gpu in schedule.present)) < (schedule.ranks or 0):
        raise MachineLacks(
            f"{schedule.ranks} GPUs are required, but the driver shows {most}.",
            "Check `nvidia-smi` on the node, and how many GPUs the job was given.",
        )


def _add(
    schedule: Schedule, probe: Probe, request: Request, environments: Sequence[Venv], manifest: Manifest | None
) -> Iterator[Finding]:
    """Schedules the probe, and gives those of its findings that need nothing run."""
    having = [venv for venv in environments if _applies(probe, venv)]
    if not having and probe.library:
        yield _absent(probe, environments, bool(request.probes or (probe is probe_list.MEGATRON and request.recipes)))
    elif probe is probe_list.NODE:
        yield node_findings.describe(schedule.devices)
        yield from node_findings.judge_driver(schedule.devices, having, schedule.present)
        for venv in (each for each in having if each.has("torch")):
            schedule.add_node(venv)
    elif probe is probe_list.IMPORTS:
        # Of an environment that someone else built, nothing says which mismatches its authors intended.
        of_project = manifest.venvs if manifest and request.declarations.direct is not None else ()
        for venv in having:
            known = bool(request.venvs) or venv.root in of_project
            schedule.add_imports(venv, request.declarations, known, os.path.abspath(request.folder), request.commands)
    elif probe is probe_list.MEGATRON:
        for venv in having:
            schedule.add_recipes(recipes.select(request.recipes), venv)
    elif probe is probe_list.COMMANDS:
        if request.probes and not request.commands:
            remedy = "Add a [commands.NAME] table to the project's config, or leave out --probe commands."
            yield Finding("commands.configured", "fail", None, "read", "config", "There are no commands.", remedy)
        places: Sequence[Venv | None] = having if request.venvs else [None]
        for command, place in itertools.product(request.commands, places):
            schedule.add_command(command, os.path.abspath(request.folder), place)
    elif probe not in (probe_list.AUDIT, probe_list.SIMULATE):
        for venv in having:
            schedule.add_probe(probe, venv, request.declarations)


def _simulated_schedule(request: Request, gpus: Sequence[Gpu], environments: Sequence[Venv]) -> SimulatedSchedule:
    folder = os.path.abspath(request.folder)
    places: Sequence[Venv | None] = environments if request.venvs else [None]
    commands = [place_command(each, folder, place) for each in request.commands if each.gpu for place in places]
    named = recipes.select(request.recipes) if request.recipes else ()
    gpus = [as_named(gpu, request.declarations.systems) for gpu in gpus]
    return SimulatedSchedule(gpus, environments, named, request.ranks, folder, request.declarations, commands)


def _applies(probe: Probe, venv: Venv) -> bool:
    if probe.library == "triton" and venv.tritons:
        return True
    return not probe.library or venv.has(probe.library)


def _targets(request: Request, manifest: Manifest | None, devices: Devices) -> tuple[Gpu, ...]:
    if request.arch is not None:
        return arch.parse(request.arch).gpus
    if manifest:
        return arch.parse(manifest.arch).gpus
    if present := sorted({BY_ARCH[device.arch] for device in devices.present if device.arch in BY_ARCH}):
        return tuple(present)
    raise BadInput(
        "There are no targets: none is recorded here, and no known GPU is present.",
        "Name them, such as --arch 9.0,10.0,10.3.",
    )


def _environments(request: Request, manifest: Manifest | None) -> tuple[list[Venv], list[Finding]]:
    for folder in request.venvs:
        if not venvs.find([folder]):
            cause = "is not a venv, and contains none" if os.path.exists(folder) else "does not exist"
            raise BadInput(f"{folder} {cause}.", "Give --venv a folder that has a pyvenv.cfg, or a folder of venvs.")
    named = venvs.find(request.venvs) if request.venvs else list(manifest.venvs if manifest else ())
    others = venvs.search(request.everywhere) if request.everywhere or not request.venvs else {}
    findings = []

    def on_broken(root: str, why: str) -> None:
        remedy = "Recreate the venv on a Python, 3.10 or later, that this user can reach and run."
        findings.append(
            Finding("imports.python", "fail", None, "read", root, f"Its Python does not run: {why}", remedy)
        )

    found = venvs.inspect_all(named, others, on_broken)
    if not findings and not any(venv.has(library) for venv in found for library in venvs.LIBRARIES):
        message, subject = f"No venv has any of {', '.join(venvs.LIBRARIES)}.", ", ".join(named) or "/"
        remedy = "Check that this is what you meant to verify, and that the venvs were given their extras."
        findings.append(Finding("imports.installed", "warn", None, "read", subject, message, remedy))
    return found, findings


def _mismatches(gpus: Sequence[Gpu], manifest: Manifest | None, devices: Devices) -> Iterator[Finding]:
    built_for = [gpu.arch for gpu in arch.parse(manifest.arch).gpus] if manifest else None
    targets = [gpu.arch for gpu in gpus]
    for device in {device.arch: device for device in devices.present}.values():
        said = []
        if built_for and device.arch not in built_for:
            said.append(f"The image was built for {', '.join(built_for)}, not for this {device.name} ({device.arch}).")
        if device.arch not in targets:
            said.append(f"Nothing runs on the {device.name}, since {device.arch} is not a target.")
        if said:
            remedy = f"Add {device.arch} to --arch." if device.arch in BY_ARCH else "Verify on a target GPU."
            about = device.arch if device.arch in targets else None
            yield Finding("check.gpu", "warn", about, "read", device.name, " ".join(said), remedy)


def _absent(probe: Probe, environments: Sequence[Venv], asked: bool) -> Finding:
    flags = "--probe or --recipe" if probe is probe_list.MEGATRON else "--probe"
    return Finding(
        f"{probe.name}.installed",
        "fail" if asked else "skip",
        None,
        "read",
        ", ".join(venv.root for venv in environments) or "/",
        f"No venv has {probe.library}.",
        f"Install it, or do not ask for it with {flags}." if asked else None,
    )


def _audit(request: Request, paths: Sequence[str], gpus: Sequence[Gpu]) -> list[Finding]:
    asked = {"paths": paths, "arch": ",".join(gpu.arch for gpu in gpus), "config": request.image_config}
    # Some findings have the image's name as their subject, and each build has another.
    config = dict(request.image_config or {})
    name = config.pop("name", None)
    key = {**asked, "config": config}
    if kept := reuse.recall(key):
        found = reuse.as_reused(kept["findings"])
        return [replace(each, subject=str(name)) if each.subject == kept["name"] else each for each in found]
    try:
        answer = child.ask(sys.executable, "imgprobe.audit.run", asked, None, request.timeout)
    except child.ChildFailed as error:
        remedy = "On a slow disk, raise --timeout."
        return [
            Finding("audit.start", "fail", None, "read", ", ".join(paths) or "/", f"The audit failed: {error}", remedy)
        ]
    if answer["reached"] and all(each["status"] != "fail" for each in answer["findings"]):
        reuse.keep_walk(key, {"name": name, "findings": answer["findings"]}, answer["reached"])
    return [Finding(**each) for each in answer["findings"]]


def _run(
    schedule: Schedule,
    simulated: SimulatedSchedule,
    meanwhile: Callable[[], list[Finding]],
    timeout: float,
    watcher: Watcher,
) -> list[Finding]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with _scratch() as scratch, ThreadPoolExecutor(min(cores, _MOST_JOBS)) as pool:
        runner = Runner(Path(scratch), timeout, watcher)
        try:
            # These come first, so that no node keeps the others waiting.
            findings = [finding for task in schedule.across_nodes for finding in runner.run(task)]
            # The slowest start first: `imports`, which grows with the venv, and then the last probes.
            order = sorted(schedule.on_cpu, key=lambda task: task.probe == probe_list.IMPORTS.name)
            started = {id(task): pool.submit(runner.run, task) for task in reversed(order)}
            findings += meanwhile() + [finding for task in schedule.on_cpu for finding in started[id(task)].result()]
            findings += [finding for task in schedule.alone for finding in runner.run(task)]
            tasks, left_out = simulated.tasks(findings)
            found = [finding for each in pool.map(runner.run, tasks) for finding in each]
            # Where nothing can be simulated, every task says so.
            return findings + left_out + [finding for at, finding in enumerate(found) if finding not in found[:at]]
        finally:
            runner.cancelled.set()


@contextlib.contextmanager
def _reusing(changeable: reuse.Changeable | None, watcher: Watcher) -> Iterator[None]:
    if not changeable:
        yield
        return
    with _scratch() as folder:
        memory = reuse.Memory(changeable, Path(folder))
        try:
            yield
        finally:
            watcher.log(reuse.LOG_NAME, memory.close())


def _scratch() -> tempfile.TemporaryDirectory[str]:
    # /dev/shm is all that a read-only container can write to, unless it was given a tmpfs.
    for parent in (None, "/dev/shm"):
        try:
            return tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent)
        except OSError:
            continue
    raise MachineLacks("No folder can be written to.", "Mount a writable /tmp, or name a folder in TMPDIR.")
