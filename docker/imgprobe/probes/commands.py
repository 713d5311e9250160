"""The project's own command passes if it exits with 0."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Iterator
from functools import partial

from imgprobe.harness.steps import Context, Outcome, Step, StepFailed
from imgprobe.masking import mask
from imgprobe.simulation import simulator
from imgprobe.system import child, devices

_DRAIN = 2


def steps(context: Context) -> Iterator[Step]:
    gpu, name = context.gpus[0] if context.gpus else None, context.options["name"]
    remedy = f"See the end of the log in the evidence. The command is `commands.{name}` in the project's config."
    run = partial(_run, context.options["run"], context.options["folder"], context.options["env"])
    yield Step(f"commands.{name}", gpu, "ran", f"Running {name}", remedy, run)


def _run(words: list[str], folder: str, own: dict[str, str]) -> Outcome:
    env = {**os.environ, **own}
    if devices.is_simulated():
        # The simulator has put itself in front of the command's own values of these.
        env.update({name: os.environ[name] for name in simulator.SEARCH_PATHS})
    try:
        # A pipe, since a script that writes to /dev/stderr would empty a file.
        process = subprocess.Popen(
            words, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise StepFailed(f"{error.filename or words[0]} cannot be run: {error.strerror}") from None
    began = os.fstat(1).st_size
    copier = threading.Thread(target=_copy, args=(process,), daemon=True)
    copier.start()
    status = process.wait()
    # Whatever it left running may keep the pipe open.
    copier.join(_DRAIN)
    if not status:
        return Outcome("It exited with 0.")
    start = max(began, os.fstat(1).st_size - (1 << 16))
    said = child.telling_line(mask(os.pread(1, 1 << 16, start).decode(errors="replace"), env))
    evidence = {"exit_status": status, "last_line": said}
    return Outcome(f"It ended with {child.ending(status)}: {said or 'it printed nothing'}", "fail", evidence)


def _copy(process: subprocess.Popen[bytes]) -> None:
    while process.stdout and (data := os.read(process.stdout.fileno(), 1 << 16)):
        os.write(1, data)
