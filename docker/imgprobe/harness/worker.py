"""Run as a child, in the venv under test: performs one probe's steps and tells the runner of each."""

from __future__ import annotations

import importlib
import json
import os
import resource
import sys
import traceback
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from imgprobe.gpus import BY_ARCH
from imgprobe.harness.reuse import LoggedVersions
from imgprobe.harness.steps import Context, Outcome, Step, StepFailed, Unsupported, cause_of
from imgprobe.system.venvs import Venv


def _perform(step: Step) -> Outcome:
    try:
        return step.run()
    except Unsupported as error:
        return Outcome(f"{step.doing} was left out: {error}", "skip", {"lacks": str(error)})
    except Exception as error:
        # A failed check's own text is the news. Its traceback would push a rank's out of the log's end.
        traceback.print_exc(limit=0 if isinstance(error, StepFailed) else None)
        remedy = error.remedy if isinstance(error, StepFailed) else None
        return Outcome(f"{step.doing} failed: {cause_of(error)}", "fail", remedy=remedy)


def _main(request: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(request["events"], False)
    events = os.fdopen(request["events"], "w")

    def tell(kind: str, value: object = None) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        # The log's size marks where one step's output ends and the next one's begins.
        print(json.dumps([kind, value, os.fstat(1).st_size]), file=events, flush=True)

    venv = Venv(**{**request["venv"], "packages": LoggedVersions(request["venv"]["packages"])})
    gpus = tuple(replace(BY_ARCH[arch], names=tuple(names)) for arch, names in request["gpus"])
    context = Context(venv, gpus, Path.cwd(), request["options"], request["time_limit"], partial(tell, "status"))
    steps: Iterable[Step] = getattr(importlib.import_module(request["module"]), request["function"])(context)
    for step in islice(steps, request["done"], None):
        arch = step.gpu.arch if step.gpu else None
        print(f"== {step.id}: {step.doing}")
        tell("begin", [step.id, arch, step.kind, step.doing, step.remedy, step.evidence, step.subject])
        outcome = _perform(step)
        tell("end", asdict(outcome))
        print(f"== {outcome.status}: {outcome.message}", flush=True)
    tell("finished")


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
