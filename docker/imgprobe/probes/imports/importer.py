"""Imports the project's own packages, its direct dependencies, and all packages that are native or need torch."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from imgprobe.audit.settlement import OBSERVED, Observation
from imgprobe.declarations import Declarations
from imgprobe.harness.steps import Context, Outcome, Step
from imgprobe.probes.imports import diagnosis
from imgprobe.probes.imports.attempt import ImportAttempt, ImportJob, ImportPool
from imgprobe.probes.imports.diagnosis import Diagnosis
from imgprobe.probes.imports.distributions import DependencyGraph, Distribution
from imgprobe.system.venvs import LIBRARIES

_REMEDY = "See the end of the log in the evidence. To leave it out, list it in [imports] skip."


@dataclass(frozen=True)
class _Target:
    name: str
    job: ImportJob
    package: Distribution | None
    """None for a module that [imports] also names."""
    direct: bool


class PackageImporter:
    def __init__(self, context: Context, graph: DependencyGraph, declared: Declarations, inherited: str) -> None:
        self._context, self._graph, self._declared, self._inherited = context, graph, declared, inherited
        self._direct = graph.direct(declared.direct)
        self._closures = {name: graph.closure([name]) for name in graph.packages}
        self._used_modules: set[str] = set()
        """What importing the direct packages has imported in turn."""
        self._failures: dict[str, str] = {}
        """The package that each error was first reported for."""
        self.broken: set[str] = set()
        """The modules that are reported as failures, or are left out."""

    def steps(self) -> Iterator[Step]:
        targets = list(self._targets())
        pool = ImportPool(
            self._context, (each.job for each in targets if not self._reason_to_skip(each)), self._inherited
        )
        for target in targets:
            evidence: dict[str, Any] = {"venv": self._context.venv.root, "modules": target.job.modules}
            if package := target.package:
                evidence.update(package=package.name, package_version=package.version, direct=target.direct)
                evidence.update({"editable": True} if package.is_editable else {})
            evidence["needs_torch"] = self._needs_torch(target)
            id = "imports.package" if package else "imports.module"
            run = partial(self._import, target, pool)
            yield Step(id, None, "ran", f"Importing {target.name}", _REMEDY, run, evidence, target.name)

    def _targets(self) -> Iterator[_Target]:
        """The direct ones come first, since they show which of the others the project uses."""
        # Several wheels may make up one module. The `core` steps import those of torch, Triton, TE and Megatron.
        claimed = set(LIBRARIES)
        for direct in (True, False):
            for package in self._chosen(direct):
                if modules := [module for module in package.modules if module not in claimed]:
                    claimed.update(modules)
                    wanted = tuple(module for module in modules if not self._declared.skips(module))
                    yield _Target(package.name, ImportJob(wanted), package, direct)
            if direct:
                for module in self._declared.also:
                    yield _Target(module, ImportJob((module,), self._context.options["folder"]), None, True)

    def _chosen(self, direct: bool) -> list[Distribution]:
        """Dependencies come first, so that an error is reported for the package that has it."""
        names = [name for name in self._graph.packages if (name in self._direct) == direct]
        if not direct:
            names = [x for x in names if "torch" in self._closures[x] or self._graph.packages[x].has_native_code]
        core = {name for providers in LIBRARIES.values() for name in providers}
        return [self._graph.packages[x] for x in sorted(names, key=lambda x: len(self._closures[x])) if x not in core]

    def _needs_torch(self, target: _Target) -> bool:
        return target.package is not None and "torch" in self._closures[target.name]

    def _reason_to_skip(self, target: _Target) -> str | None:
        if not target.job.modules or self._declared.skips(target.name):
            return f"{target.name} is listed in [imports] skip."
        if self._needs_torch(target) and "torch" not in sys.modules and not self._declared.skips("torch"):
            return f"{target.name} needs torch, which does not import."
        return None

    def _import(self, target: _Target, pool: ImportPool) -> Outcome:
        if reason := self._reason_to_skip(target):
            self.broken.update(target.package.modules if target.package else target.job.modules)
            return Outcome(reason, "skip")
        result, modules = pool.result(target.job), target.job.modules
        used = target.direct or not self._used_modules.isdisjoint(modules)
        if target.direct:
            self._used_modules.update(result.modules)

        title = str(target.package or target.name)
        if not result.error:
            outcome = Outcome(f"{title} imports.", evidence={"reused": True} if result.reused else {})
        elif diagnosis.needs_gpu(result):
            message = f"{title} needs an NVIDIA driver or a GPU merely to import: {result.error}"
            outcome = Outcome(message, "skip", {"needs_driver": True})
        elif self._may_clash_with_torch(target, result) and not pool.result(replace(target.job, fresh=True)).error:
            message = f"{title} imports on its own, but not after torch: {result.error}"
            outcome = Outcome(message, "warn", remedy=f"Import {modules[0]} before torch.")
        else:
            found = diagnosis.diagnose(result, target.package, self._graph)
            outcome = self._failure(title, found, result, target.direct)
            self.broken.update(modules if target.direct else ())
        if target.package:
            providers = [x.name for x in self._graph.packages.values() if not set(modules).isdisjoint(x.modules)]
            seen = Observation(target.package.site, providers, used, not result.error, result.loaded, result.refused)
            outcome.evidence[OBSERVED] = asdict(seen)
        return outcome

    def _may_clash_with_torch(self, target: _Target, result: ImportAttempt) -> bool:
        """Only a fault among native libraries can be torch's doing."""
        native = result.error.startswith("it aborted") or bool(result.refused)
        return native and "torch" in sys.modules and not self._needs_torch(target)

    def _failure(self, title: str, found: Diagnosis, result: ImportAttempt, direct: bool) -> Outcome:
        evidence: dict[str, Any] = {"cause": result.error, "culprit": found.culprit}
        if result.status < 0:
            evidence["ended_early"] = True
        if found.missing_libraries:
            evidence["missing"] = list(found.missing_libraries)
        where = f"{result.error} at {result.frames[-1] if result.frames else title}"
        first = self._failures.setdefault(where, title)
        if first != title:
            return Outcome(f"{title} does not import, for the same reason as {first}.", "skip", evidence)
        message = f"{title} does not import: {found.cause.rstrip('.')}."
        if direct:
            return Outcome(message, "fail", evidence, found.remedy)
        message += " The project's own dependencies import without it, so this matters only if you use it."
        return Outcome(message, "warn", evidence, found.remedy)
