"""Imports packages with a simulated GPU present, since some need a driver or check the GPU as they load."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from imgprobe import known_errors
from imgprobe.harness.simulated_schedule import GpuPackage
from imgprobe.harness.steps import Context, Outcome, Step
from imgprobe.probes.imports import diagnosis
from imgprobe.probes.imports.attempt import ImportJob, ImportPool, load
from imgprobe.probes.simulate.recording import Recording

_REMEDY = (
    "Fix what the error names, or use a release that supports this GPU. To leave it out, list it in [imports] skip."
)


def steps(context: Context) -> Iterator[Step]:
    (gpu,) = context.gpus
    for fields in context.options.get("packages", ()):
        package = GpuPackage(**fields)
        doing = f"Importing {package.name} with a simulated {gpu.sm}"
        evidence = {"package": package.name, "modules": package.modules, "venv": context.venv.root}
        run = partial(_import, context, package)
        yield Step(f"simulate.{package.id}", gpu, "ran", doing, _REMEDY, run, evidence, package.name)


def _import(context: Context, package: GpuPackage) -> Outcome:
    """The packages share this process, which is quick. Only a new process shows that a failure is the package's own."""
    recording = Recording(context)
    if _imports_here(package):
        outcome = recording.judge(lambda: Outcome(""))
    else:
        outcome = Recording(context, in_new_process=True).judge(partial(_import_alone, context, package))
    if outcome.evidence.get("needs_driver"):
        return outcome
    if outcome.status in ("pass", "skip"):
        gaps = {key: value for key, value in outcome.evidence.items() if key == "not_simulated"}
        return Outcome(f"{package.name} imports with a simulated {context.gpus[0].sm}.", evidence=gaps)
    message = outcome.message.replace("The step", f"Importing {package.name}", 1)
    known = known_errors.of_build(message)
    remedy = known.remedy if known else _REMEDY
    if package.direct or outcome.status == "warn":
        return replace(outcome, message=message, remedy=remedy if outcome.status == "fail" else outcome.remedy)
    message += " The project does not depend on it directly, so this matters only if you use it."
    return replace(outcome, status="warn", message=message, remedy=remedy)


def _imports_here(package: GpuPackage) -> bool:
    # Some packages read the command line as they are imported.
    del sys.argv[1:]
    if package.folder and package.folder not in sys.path:
        sys.path.append(package.folder)
    try:
        for module in package.modules:
            load(module)
    except (Exception, SystemExit):
        traceback.print_exc()
        return False
    return True


def _import_alone(context: Context, package: GpuPackage) -> Outcome:
    # Native libraries often count on torch to have loaded CUDA's.
    first = ("torch",) if package.needs_torch else ()
    job = ImportJob((*first, *package.modules), package.folder, fresh=True)
    attempt = ImportPool(context, [job]).result(job)
    if not attempt.error:
        return Outcome("")
    if diagnosis.needs_gpu(attempt):
        message = f"{package.name} needs a part of the NVIDIA driver that is not simulated: {attempt.error}"
        return Outcome(message, "skip", {"needs_driver": True})
    return Outcome(attempt.error, "fail", {"exit_status": attempt.status})
