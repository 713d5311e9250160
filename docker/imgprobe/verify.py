"""Decides which probes run in which venv and on which GPU, runs them, and gathers the findings."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgprobe import arch, child, probes, venvs
from imgprobe.audit.tree import SCRATCH_PREFIX
from imgprobe.devices import Device, Devices
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgprobe.gpus import BY_ARCH, Gpu
from imgprobe.manifest import Manifest
from imgprobe.probes import DEFAULT_TIMEOUT, Probe
from imgprobe.runner import Runner, Task
from imgprobe.venvs import Venv

_MOST_JOBS = 4


@dataclass(frozen=True)
class Request:
    venvs: tuple[str, ...] = ()
    """Folders. With none, the manifest's venvs and those in the usual places."""
    arch: str | None = None
    probes: tuple[str, ...] = ()
    require_gpu: bool = False
    timeout: float = DEFAULT_TIMEOUT
    everywhere: bool = False
    image_config: dict[str, Any] | None = None
    """For the audit: the fields of an ImageConfig."""


def verify(
    request: Request, manifest: Manifest | None, devices: Devices, on_finding: Callable[[Finding], None]
) -> list[Finding]:
    chosen = probes.select(request.probes)
    if request.require_gpu and not devices.present:
        raise MachineLacks(
            f"A GPU is required, but {devices.why_none}.",
            "Run this on a GPU node whose engine has the NVIDIA Container Toolkit, or leave out --require-gpu.",
        )
    gpus = _targets(request, manifest, devices)
    usable = {gpu: d for gpu in gpus for d in reversed(devices.present) if d.arch == gpu.arch}
    if request.require_gpu and not usable:
        first = devices.present[0]
        raise MachineLacks(
            f"A target GPU is required, but this machine's {first.name} is {first.arch}, "
            f"and the targets are {', '.join(gpu.arch for gpu in gpus)}.",
            "Run this on one of those, or name this GPU with --arch.",
        )

    environments, findings = _environments(request, manifest)
    findings += _mismatches(gpus, manifest, devices)
    on_cpu: list[Task] = []
    on_gpu: list[Task] = []
    for probe in (each for each in chosen if each is not probes.AUDIT):
        having = [venv for venv in environments if not probe.library or venv.has(probe.library)]
        if not having and probe.library:
            findings.append(_absent(probe, environments, asked=bool(request.probes)))
        for venv in having:
            if not (probe.cpu_is_fallback and usable):
                on_cpu.append(_task(probe, venv, gpus, None))
            for gpu in gpus if probe.gpu_id else ():
                if gpu in usable:
                    on_gpu.append(_task(probe, venv, (gpu,), usable[gpu]))
                else:
                    findings.append(_needs_gpu(probe, venv, gpu, devices))

    def audit() -> list[Finding]:
        # The whole file system is audited only where it is known to be an image's.
        whole = request.everywhere or (manifest and not request.venvs)
        roots = [] if whole else [venv.root for venv in environments]
        return _audit(request, roots, gpus) if probes.AUDIT in chosen and (whole or roots) else []

    findings += _run(on_cpu, on_gpu, audit, request.timeout, on_finding)
    if request.require_gpu and on_gpu and all(finding.level != "ran-on-gpu" for finding in findings):
        remedy = "See why its steps were skipped; running kernels needs torch in the venv."
        findings.append(Finding("check.gpu", "fail", None, "read", "GPU", "Nothing ran on the required GPU.", remedy))
    order = {probe.name: index for index, probe in enumerate(probes.PROBES)}
    return sorted(findings, key=lambda f: (order.get(f.probe, -1), f.subject, f.status == "skip"))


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
            cause = "is not a venv, and holds none" if os.path.exists(folder) else "does not exist"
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
    return Finding(
        f"{probe.name}.installed",
        "fail" if asked else "skip",
        None,
        "read",
        ", ".join(venv.root for venv in environments) or "/",
        f"No venv has {probe.library}.",
        f"Install it, or leave out --probe {probe.name}." if asked else None,
    )


def _needs_gpu(probe: Probe, venv: Venv, gpu: Gpu, devices: Devices) -> Finding:
    reason = devices.why_none or "this machine has " + ", ".join(sorted({device.name for device in devices.present}))
    message = f"Running on {gpu.sm} needs such a GPU ({', '.join(gpu.names)}), and {reason}."
    return Finding(probe.gpu_id, "skip", gpu.arch, "read", venv.root, message)


def _audit(request: Request, paths: Sequence[str], gpus: Sequence[Gpu]) -> list[Finding]:
    asked = {"paths": paths, "arch": ",".join(gpu.arch for gpu in gpus), "config": request.image_config}
    try:
        return [
            Finding(**each) for each in child.ask(sys.executable, "imgprobe.audit.run", asked, None, request.timeout)
        ]
    except child.ChildFailed as error:
        remedy = "On a slow disk, raise --timeout."
        return [
            Finding("audit.start", "fail", None, "read", ", ".join(paths) or "/", f"The audit failed: {error}", remedy)
        ]


def _task(probe: Probe, venv: Venv, gpus: tuple[Gpu, ...], device: Device | None) -> Task:
    # What needs no GPU sees none, so that it takes the same path on every machine.
    env = {"CUDA_VISIBLE_DEVICES": device.selector if device else "", "TRITON_INTERPRET": "0"}
    return Task(probe.name, probe.module, "gpu_steps" if device else "steps", venv, gpus, env)


def _run(
    on_cpu: Sequence[Task],
    on_gpu: Sequence[Task],
    meanwhile: Callable[[], list[Finding]],
    timeout: float,
    on_finding: Callable[[Finding], None],
) -> list[Finding]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with _scratch() as scratch, ThreadPoolExecutor(min(cores, _MOST_JOBS)) as pool:
        runner = Runner(Path(scratch), timeout, on_finding)
        try:
            # The slowest probes are the last, so they start first.
            started = [pool.submit(runner.run, task) for task in reversed(on_cpu)]
            findings = meanwhile() + [finding for future in reversed(started) for finding in future.result()]
            # One at a time: a GPU in exclusive mode takes a single process.
            return findings + [finding for task in on_gpu for finding in runner.run(task)]
        finally:
            runner.cancelled.set()


def _scratch() -> tempfile.TemporaryDirectory[str]:
    # /dev/shm is all that a read-only container can write to, unless it was given a tmpfs.
    for parent in (None, "/dev/shm"):
        try:
            return tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent)
        except OSError:
            continue
    raise MachineLacks("No folder can be written to.", "Mount a writable /tmp, or name a folder in TMPDIR.")
