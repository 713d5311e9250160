"""Runs the project's import statements. A package that loads its parts lazily imports even if they do not."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from imgprobe.harness.steps import Context, Outcome, Step
from imgprobe.probes.imports import diagnosis
from imgprobe.probes.imports.attempt import STARTED, ImportAttempt, ImportJob, ImportPool
from imgprobe.probes.imports.distributions import DependencyGraph
from imgprobe.probes.imports.project_code import Certainty, ProjectCode, Statement
from imgprobe.report.grouping import abridged

_ID = "imports.statement"
_REMEDY = "See the end of the log in the evidence. To leave a module out, list it in [imports] skip."
_ADD_IT = "Add what provides that to the project's dependencies, or list the module in [imports] skip."
_MOST_CONFIRMED = 12


@dataclass(frozen=True)
class StatementRunner:
    context: Context
    graph: DependencyGraph
    code: ProjectCode
    broken: set[str]
    """The modules whose failure to import is already reported."""
    inherited: str
    """This is the log of what this process read for its forks."""

    def steps(self) -> Iterator[Step]:
        """Gives a step for each statement that fails, and one for all the others."""
        found = [each for each in self.code.statements if each.package not in sys.stdlib_module_names]
        absent = [each for each in found if not _is_installed(each.package) and each.certainty >= Certainty.OWN]
        yield from self._absent([each for each in absent if not self.code.has_folder(each.package)])
        # A module that needs an absent package is for another environment, unless a job starts with it.
        optional = {each.file for each in absent}
        wanted = [
            each
            for each in found
            if _is_installed(each.package) and not any(f"{each.module}.".startswith(f"{x}.") for x in self.broken)
            if each.file not in optional or each.certainty is Certainty.ENTRY
        ]
        if wanted:
            yield from self._installed(wanted)

    def _absent(self, absent: Sequence[Statement]) -> Iterator[Step]:
        doubtful = []
        for each in {each.package: each for each in reversed(absent)}.values():
            if each.certainty is Certainty.ENTRY and not self.code.changes_the_path:
                message = f"`{each.text}` runs whenever the job starts, and there is no module `{each.package}`."
                outcome = Outcome(message, "fail", {"package": each.package}, _ADD_IT)
                yield Step.settled(_ID, None, outcome, self.code.place(each))
            else:
                doubtful.append(f"{each.package} ({self.code.place(each)})")
        if doubtful:
            message = (
                f"The project imports modules that are not installed: {abridged(sorted(doubtful), 6)}. "
                "That matters only if your job uses those files."
            )
            yield Step.settled("imports.optional", None, Outcome(message, "warn", {"absent": doubtful}, _ADD_IT))

    def _installed(self, wanted: Sequence[Statement]) -> Iterator[Step]:
        # Of the places that have a statement, the surest stands for it.
        surest = {each.text: each for each in reversed(wanted)}
        failed = self._failing(list(dict.fromkeys(each.text for each in wanted)))
        failing = [each for each in wanted if each.text in failed and surest[each.text] is each]
        for_gpu = [each for each in failing if diagnosis.needs_gpu(ImportAttempt(details=failed[each.text]))]
        for each in [each for each in failing if each not in for_gpu][:_MOST_CONFIRMED]:
            # An earlier import may be what makes a later one work, or what breaks it.
            earlier = [x for x in wanted if x.file == each.file and x.line < each.line and x.text not in failed]
            job = ImportJob((*(x.text for x in sorted(earlier, key=lambda x: x.line)), each.text))
            evidence = self._evidence(job.modules) | {
                "package": each.package,
                "direct": each.certainty >= Certainty.OWN,
            }
            run = partial(self._confirm, each, job)
            yield Step(_ID, None, "ran", f"Running `{each.text}`", _REMEDY, run, evidence, self.code.place(each))
        if sure := [each for each in for_gpu if each.certainty >= Certainty.OWN]:
            evidence = {**self._evidence([each.text for each in sure]), "direct": True, "needs_driver": True}
            message = f"{len(sure)} import statement(s) need an NVIDIA driver or a GPU, such as `{sure[0].text}`."
            yield Step.settled(_ID, None, Outcome(message, "skip", evidence), "the project's imports")
        if ran := len(surest) - len(failed):
            outcome = Outcome(f"{ran} of the project's {len(surest)} distinct import statements ran.")
            evidence = {"modules": sorted({each.package for each in wanted})}
            yield Step(
                "imports.project", None, "ran", "Running the project's imports", _REMEDY, lambda: outcome, evidence
            )

    def _evidence(self, statements: Sequence[str]) -> dict[str, object]:
        return {"venv": self.context.venv.root, "modules": statements, "needs_torch": self.context.venv.has("torch")}

    def _attempt(self, job: ImportJob) -> ImportAttempt:
        return ImportPool(self.context, [job], self.inherited).result(job)

    def _failing(self, statements: list[str]) -> dict[str, str]:
        """They share a process, which is quick. If one of them ends it, the others get another."""
        fatal: dict[str, str] = {}
        while remaining := tuple(each for each in statements if each not in fatal):
            attempt = self._attempt(ImportJob(remaining, keep_going=True))
            if not attempt.error:
                return {**fatal, **attempt.failed}
            last = attempt.details.rpartition(STARTED)[2].partition("\n")[0]
            fatal[last if last in remaining else remaining[0]] = attempt.error
        return fatal

    def _confirm(self, statement: Statement, job: ImportJob) -> Outcome:
        attempt = self._attempt(job)
        if attempt.error.startswith("it aborted"):
            # This process has imported torch, which the file may not do first.
            attempt = self._attempt(replace(job, fresh=True))
        if not attempt.error:
            return Outcome(f"`{statement.text}` runs after the earlier imports of its own file.")
        if diagnosis.needs_gpu(attempt):
            message = f"`{statement.text}` needs an NVIDIA driver or a GPU: {attempt.error}"
            return Outcome(message, "skip", {"needs_driver": True})
        package = next((each for each in self.graph.packages.values() if statement.package in each.modules), None)
        found = diagnosis.diagnose(attempt, package, self.graph)
        message, evidence = f"`{statement.text}` fails: {found.cause.rstrip('.')}.", {"cause": attempt.error}
        if statement.certainty >= Certainty.OWN:
            return Outcome(message, "fail", evidence, found.remedy)
        return Outcome(f"{message} That matters only if the line is reached.", "warn", evidence, found.remedy)


@cache
def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None
