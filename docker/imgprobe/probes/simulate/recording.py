"""Judges one step from what the simulator recorded while it ran."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from imgprobe.evidence import Evidence
from imgprobe.harness.steps import Context, Outcome, ProcessLost, Unsupported, cause_of
from imgprobe.simulation import verdicts
from imgprobe.simulation.simulator import Simulation

_OF_ANY_JOB = ("simulate.venv-write", "simulate.network")


class Recording:
    """It begins when it is made. With `in_new_process`, nothing that this process did earlier bears on it."""

    def __init__(self, context: Context, in_new_process: bool = False) -> None:
        self._simulation = Simulation.of_this_process(context.gpus[0], context.options["simulated_gpus"])
        self._start = self._simulation.position()
        self._running = None if in_new_process else os.getpid()

    def judge(self, run: Callable[[], Outcome], is_users_code: bool = False) -> Outcome:
        status = 0
        try:
            outcome = run()
        except Unsupported:
            raise
        except ProcessLost as error:
            outcome, status = Outcome(cause_of(error), "fail"), error.status
        except Exception as error:
            # This prints the traceback, and tells the simulator what had been made up by then.
            sys.excepthook(type(error), error, error.__traceback__)
            outcome = Outcome(cause_of(error), "fail")
        if outcome.status == "skip":
            return outcome
        seen, error_text = Evidence(outcome.evidence), ""
        if outcome.status == "fail":
            status = status or int(seen.exit_status or 1)
            # A command that has run and failed has an exit status and output, and perhaps no exception.
            error_text = "" if "last_line" in outcome.evidence else outcome.message
        summary = self._simulation.summary(self._start, self._running)
        actor = "The command" if is_users_code else "The step"
        verdict, *warnings = verdicts.judge(summary, status, "", error_text, seen.last_line, actor)
        # The step's own measurements are of made-up values.
        kept = {key: value for key, value in outcome.evidence.items() if key in ("left_out", "graphed_layers", "ranks")}
        evidence = {**kept, **verdict.evidence}
        for warning in warnings:
            evidence.update(
                {"not_simulated" if key == "calls" else key: each for key, each in warning.evidence.items()}
            )
        message = " ".join(finding.message for finding in (verdict, *warnings))
        # What imgtool's own step leaves out or falls back to says nothing of the user's job.
        notable = [each for each in warnings if is_users_code or each.id in _OF_ANY_JOB]
        if notable and verdict.status in ("pass", "skip"):
            return Outcome(message, "warn", evidence, " ".join(filter(None, (each.remedy for each in notable))))
        if verdict.status == "skip" and not summary.not_simulated:
            # As on a real GPU, a step that ends well has passed even if it launched no kernel.
            return Outcome(message, "pass", evidence)
        return Outcome(message, verdict.status, evidence, verdict.remedy)
