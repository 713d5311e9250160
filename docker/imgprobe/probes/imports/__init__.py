"""The venv's packages import, for the user who is running them, and have the versions that they ask of each other."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial

from imgprobe import declarations
from imgprobe.harness import reuse
from imgprobe.harness.steps import Context, Outcome, Step
from imgprobe.probes.imports import core, unmet
from imgprobe.probes.imports.distributions import DependencyGraph
from imgprobe.probes.imports.importer import PackageImporter
from imgprobe.probes.imports.project_code import ProjectCode
from imgprobe.probes.imports.statements import StatementRunner
from imgprobe.system.venvs import LIBRARIES


def steps(context: Context) -> Iterator[Step]:
    declared = declarations.parse(context.options["declarations"])
    graph = DependencyGraph.of_this_python()
    # Each package is imported in a fork that has torch already, and nothing else.
    with reuse.logging_reads() as of_torch:
        yield from core.torch_steps(context.venv, declared)
    importer = PackageImporter(context, graph, declared, of_torch)
    yield from importer.steps()
    # If torch does not import, most of a project's statements would only say so again.
    if "torch" in sys.modules or not context.venv.has("torch"):
        own = [graph.packages[name] for name in declared.direct or () if name in graph.packages]
        scripts = [f"-m {module}" for package in own for module in package.script_modules]
        code = ProjectCode(declared, context.options["entry_words"] + scripts)
        yield from StatementRunner(context, graph, code, importer.broken, of_torch).steps()
    key = [
        context.venv.root,
        declared.skip,
        [context.venv.version(each) for each in LIBRARIES if context.venv.has(each)],
    ]
    yield from _as_one(key, core.other_steps(context.venv, declared), of_torch)
    yield from unmet.steps(graph, declared, context.options["overrides_known"])


def _as_one(key: object, steps: Iterable[Step], inherited: str) -> Iterator[Step]:
    """These steps build on each other in this process, so all of their results are reused, or none."""
    if kept := reuse.recall(key):
        for step, fields in zip(steps, kept, strict=True):
            yield replace(step, run=partial(Outcome, **fields), evidence={**step.evidence, "reused": True})
        return
    outcomes: list[Outcome] = []

    def run(step: Step) -> Outcome:
        outcomes.append(step.run())
        return outcomes[-1]

    with reuse.logging_reads() as log:
        listed = [replace(step, run=partial(run, step)) for step in steps]
        yield from listed
    if len(outcomes) == len(listed) and all(each.status != "fail" for each in outcomes):
        reuse.keep(key, [asdict(each) for each in outcomes], [inherited, log])
