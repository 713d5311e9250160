"""Run as a child, in the venv under test: performs one probe's steps and tells the runner of each."""

from __future__ import annotations

import importlib
import json
import os
import resource
import sys
import traceback
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from imgprobe import child
from imgprobe.gpus import BY_ARCH
from imgprobe.steps import Context, Outcome, Step, StepFailed
from imgprobe.venvs import Venv


def _perform(step: Step) -> Outcome:
    try:
        return step.run()
    except Exception as error:
        traceback.print_exc()
        text = str(error) if isinstance(error, StepFailed) else f"{type(error).__name__}: {error}"
        first = text.strip().partition("\n")[0]
        # CUDA's errors name the cause first and follow it with general advice; compilers' logs bury it.
        cause = child.telling_line(text, otherwise=first)
        origin: BaseException = error
        while origin.__cause__:
            origin = origin.__cause__
        because = "" if origin is error else f", from {type(origin).__name__}: {child.telling_line(str(origin))}"
        return Outcome(f"{step.doing} failed: {cause}{because}", "fail")


def _main(request: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(request["events"], False)
    events = os.fdopen(request["events"], "w")

    def tell(kind: str, value: object = None) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        # The log's size marks where one step's output ends and the next one's begins.
        print(json.dumps([kind, value, os.fstat(1).st_size]), file=events, flush=True)

    context = Context(Venv(**request["venv"]), tuple(BY_ARCH[arch] for arch in request["archs"]), Path.cwd())
    steps: Iterable[Step] = getattr(importlib.import_module(request["module"]), request["function"])(context)
    for step in islice(steps, request["done"], None):
        arch = step.gpu.arch if step.gpu else None
        tell("begin", [step.id, arch, step.level, step.doing, step.remedy, step.evidence])
        tell("end", asdict(_perform(step)))
    tell("finished")


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
