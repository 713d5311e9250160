"""Runs the other probes' GPU steps on a simulated GPU, and replaces each numerical verdict with the simulator's."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from imgprobe import recipes, versions
from imgprobe.harness.steps import Context, Outcome, Step
from imgprobe.probes.simulate import gpu_imports
from imgprobe.probes.simulate.recording import Recording
from imgprobe.probes.toolchain import builds
from imgprobe.system.venvs import Venv

_CHANGED_INTERFACE = re.compile(r"\b(Attribute|Import|Name|Type)Error\b")


def steps(context: Context) -> Iterator[Step]:
    """The option `parts` names the modules and functions that give the steps of a real GPU."""
    for module, function in context.options["parts"]:
        for step in getattr(importlib.import_module(module), function)(context):
            doing = step.doing.replace(" on sm_", " on a simulated sm_")
            evidence = {**step.evidence, "system": context.gpus[0].names[0]}
            run = partial(_run, context, step)
            yield replace(step, id=f"simulate.{step.id}", doing=doing, run=run, evidence=evidence)
    # These come last, since a package may change torch as it loads.
    for step in builds.steps(context, lambda run, in_new_process: Recording(context, in_new_process).judge(run)):
        yield replace(step, id=f"simulate.{step.id}")
    yield from gpu_imports.steps(context)


def _run(context: Context, step: Step) -> Outcome:
    probe = step.id.partition(".")[0]
    outcome = Recording(context).judge(step.run, is_users_code=probe == "commands")
    others = _other_releases(context.venv) if probe in ("te", "megatron") else []
    if others and outcome.status == "fail" and _CHANGED_INTERFACE.search(outcome.message):
        message = f"{outcome.message} imgtool's own step may not fit {' and '.join(others)}."
        return replace(outcome, status="warn", message=message, remedy="Try `imgtool run --simulate` on your job.")
    return outcome


def _other_releases(venv: Venv) -> list[str]:
    """Name the libraries whose release is not the one that the steps were written for."""
    return [
        f"{library} {venv.version(library)}"
        for library, release in recipes.WRITTEN_FOR.items()
        if venv.has(library) and versions.parse(venv.version(library) or "")[:2] != release
    ]
