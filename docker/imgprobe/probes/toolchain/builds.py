"""Builds a kernel through each package that compiles at run time, for the real or simulated GPU that it sees."""

from __future__ import annotations

import importlib
import os
import re
import sys
import traceback
import unittest
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from imgprobe import declarations, known_errors
from imgprobe.declarations import Compiler
from imgprobe.harness import compilers
from imgprobe.harness.steps import Context, Outcome, Step
from imgprobe.probes.imports.attempt import ImportAttempt, ImportJob, ImportPool
from imgprobe.probes.imports.distributions import DependencyGraph
from imgprobe.probes.imports.project_code import ProjectCode
from imgprobe.system import child

# It is given a step's work, and whether that happens in a new process.
Judge = Callable[[Callable[[], Outcome], bool], Outcome]

# A kernel from an earlier build would answer for an earlier toolkit.
_CACHES = ("TORCH_EXTENSIONS_DIR", "FLASHINFER_WORKSPACE_BASE", "CUTE_DSL_CACHE_DIR", "CUDA_TILE_CACHE_DIR")
_CHANGED_INTERFACE = re.compile(r"(Attribute|Import|ModuleNotFound|Type)Error\b")
_REMEDY = "See the end of the log in the evidence."
_TRY_ALONE = Outcome("", "skip")


def steps(context: Context, judge: Judge = lambda run, _: run()) -> Iterator[Step]:
    (gpu,) = context.gpus
    chosen = [Compiler(**fields) for fields in context.options.get("compilers", ())]
    if chosen:
        os.environ.update(dict.fromkeys(_CACHES, str(context.scratch)))
        # A job runs with its venv first on PATH, which is where ninja is.
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(context.venv.python), *os.get_exec_path()])
    for compiler in chosen:
        evidence = {"package": compiler.package, "package_version": context.venv.packages[compiler.package]}
        doing, run = f"Building a kernel for {gpu.sm} with {compiler.name}", _Build(context, compiler, judge).run
        yield Step(f"toolchain.{compiler.name}", gpu, "compiled", doing, compiler.remedy or _REMEDY, run, evidence)


@dataclass(frozen=True)
class _Build:
    context: Context
    compiler: Compiler
    judge: Judge

    @property
    def _file(self) -> Path:
        """The code is a module, since compilers of Python read a kernel's source from its file."""
        name = re.sub(r"\W", "_", f"imgprobe_{self.compiler.name}")
        return self.context.scratch / name / f"{name}.py"

    @property
    def _title(self) -> str:
        return f"{self.compiler.package} {self.context.venv.packages[self.compiler.package]}"

    def run(self) -> Outcome:
        """The entries share this process, which is quick. Only a new one shows that a failure is the entry's own."""
        self._file.parent.mkdir(exist_ok=True)
        self._file.write_text(self.compiler.code, encoding="utf-8")
        failures: list[ImportAttempt] = []
        outcome = self.judge(self._here, False)
        if outcome is _TRY_ALONE:
            outcome = self.judge(partial(self._alone, failures), True)
        if outcome.status == "fail":
            return self._weighed(outcome, failures[0] if failures else ImportAttempt(outcome.message))
        if failures or outcome.status == "warn" or outcome.evidence.get("lacks"):
            return outcome
        return Outcome(f"{self._title} has a kernel ready for {self.context.gpus[0].sm}.")

    def _here(self) -> Outcome:
        sys.path.append(str(self._file.parent))
        try:
            importlib.import_module(self._file.stem)
        except unittest.SkipTest as reason:
            return self._left_out(str(reason))
        except (Exception, SystemExit):
            traceback.print_exc()
            return _TRY_ALONE
        return Outcome("")

    def _alone(self, failures: list[ImportAttempt]) -> Outcome:
        job = ImportJob((self._file.stem,), str(self._file.parent), fresh=True)
        attempt = ImportPool(self.context, [job]).result(job)
        if not attempt.error:
            return Outcome("")
        failures.append(attempt)
        is_own = attempt.frames[-1:] == [str(self._file)] and _CHANGED_INTERFACE.match(attempt.error)
        if is_own and self.compiler in compilers.BUILT_IN:
            return self._left_out(f"imgtool's kernel does not fit this release ({attempt.error}).")
        return Outcome(attempt.error, "fail", {"exit_status": attempt.status})

    def _left_out(self, reason: str) -> Outcome:
        return Outcome(f"No kernel was built with {self._title}: {reason}", "skip", {"lacks": reason})

    def _weighed(self, outcome: Outcome, attempt: ImportAttempt) -> Outcome:
        known = known_errors.of_build(f"{attempt.error}\n{attempt.details}")
        # An error's first line may give only the compiler's exit status.
        first, _, following = attempt.details.strip().partition("\n")
        more = following.strip().partition("\n")[0][:200] if attempt.error.endswith(first) else ""
        cause = child.complaint(attempt.details) or f"{attempt.error} {more}".strip()
        message = f"{self._title} cannot build a kernel for {self.context.gpus[0].sm}: {cause.rstrip('.')}."
        outcome = replace(outcome, message=message, remedy=self.compiler.remedy or _REMEDY)
        if known and known is not known_errors.COMPILE_ERROR:
            outcome = replace(outcome, message=f"{message} {known.cause}", remedy=known.remedy)
        if self._is_used():
            return outcome
        if known and known.name == "no-tileiras":
            # Other packages bring cuTile along, and leave its compiler to those who want it.
            return Outcome(outcome.message, "skip")
        message = f"{outcome.message} The project does not use it directly, so this matters only if your job does."
        return replace(outcome, status="warn", message=message)

    def _is_used(self) -> bool:
        declared = declarations.parse(self.context.options["declarations"])
        if self.compiler == compilers.TORCH_EXTENSION:
            return ProjectCode(declared).uses("torch.utils.cpp_extension")
        graph = DependencyGraph.of_this_python()
        if self.compiler in declared.compilers or self.compiler.package in graph.direct(declared.direct):
            return True
        package = graph.packages.get(self.compiler.package)
        return package is not None and any(map(ProjectCode(declared).uses, package.modules))
