"""The project's own command passes if it exits with 0."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from functools import partial

from imgprobe.harness.steps import Context, Outcome, Step, StepFailed
from imgprobe.masking import mask
from imgprobe.simulation import ending, simulator, world
from imgprobe.simulation.simulator import Simulation
from imgprobe.system import child, devices

_DRAIN = 2


def steps(context: Context) -> Iterator[Step]:
    gpu, name = context.gpus[0] if context.gpus else None, context.options["name"]
    remedy = f"See the end of the log in the evidence. The command is `commands.{name}` in the project's config."
    run = partial(_run, context)
    yield Step(f"commands.{name}", gpu, "ran", f"Running {name}", remedy, run)


def _run(context: Context) -> Outcome:
    words, folder, env = context.options["run"], context.options["folder"], {**os.environ, **context.options["env"]}
    wait: Callable[[subprocess.Popen[bytes]], int] = subprocess.Popen.wait
    if "simulated_gpus" in context.options:
        simulation = Simulation.of_this_process(context.gpus[0], context.options["simulated_gpus"])
        wait = partial(_wait_simulated, context, simulation, simulation.position())
        env[ending.STEPS_VARIABLE] = str(context.options["steps"] or "")
    if devices.is_simulated():
        # The simulator has put itself in front of the command's own values of these.
        env.update({name: os.environ[name] for name in simulator.SEARCH_PATHS})
    try:
        if "simulated_gpus" in context.options and (size := context.options["world_size"]):
            words = world.command_for(words, size, context.options["simulated_gpus"], env, folder)
        # A pipe, since a script that writes to /dev/stderr would empty a file.
        process = subprocess.Popen(
            words, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise StepFailed(f"{error.filename or words[0]} cannot be run: {error.strerror}") from None
    began = os.fstat(1).st_size
    copier = threading.Thread(target=_copy, args=(process,), daemon=True)
    copier.start()
    status = wait(process)
    # Whatever it left running may keep the pipe open.
    copier.join(_DRAIN)
    if not status:
        return Outcome("It exited with 0.")
    start = max(began, os.fstat(1).st_size - (1 << 16))
    said = child.telling_line(mask(os.pread(1, 1 << 16, start).decode(errors="replace"), env))
    evidence = {"exit_status": status, "last_line": said}
    return Outcome(f"It ended with {child.ending(status)}: {said or 'it printed nothing'}", "fail", evidence)


def _wait_simulated(context: Context, simulation: Simulation, since: int, process: subprocess.Popen[bytes]) -> int:
    """The command is stopped before the harness would stop this process, so that what it did is still reported."""
    signals: list[int] = []

    def stop() -> None:
        context.report("stopping at the time limit")
        signals.append(signal.SIGTERM)

    timer = threading.Timer(max(context.time_limit - 1, context.time_limit / 2), stop)
    timer.start()
    try:
        return ending.wait(process, simulation.folder, since, signals)
    finally:
        timer.cancel()


def _copy(process: subprocess.Popen[bytes]) -> None:
    while process.stdout and (data := os.read(process.stdout.fileno(), 1 << 16)):
        os.write(1, data)
