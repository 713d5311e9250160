"""The venv's packages import, for the user who is running them, and have the versions that they ask of each other."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from imgprobe import declarations
from imgprobe.harness.steps import Context, Step
from imgprobe.probes.imports import core, unmet
from imgprobe.probes.imports.distributions import DependencyGraph
from imgprobe.probes.imports.importer import PackageImporter
from imgprobe.probes.imports.project_code import ProjectCode
from imgprobe.probes.imports.statements import StatementRunner


def steps(context: Context) -> Iterator[Step]:
    declared = declarations.parse(context.options["declarations"])
    graph = DependencyGraph.of_this_python()
    # Each package is imported in a fork that has torch already, and nothing else.
    yield from core.torch_steps(context.venv, declared)
    importer = PackageImporter(context, graph, declared)
    yield from importer.steps()
    # If torch does not import, most of a project's statements would only say so again.
    if "torch" in sys.modules or not context.venv.has("torch"):
        own = [graph.packages[name] for name in declared.direct or () if name in graph.packages]
        scripts = [f"-m {module}" for package in own for module in package.script_modules]
        code = ProjectCode(declared, context.options["entry_words"] + scripts)
        yield from StatementRunner(context, graph, code, importer.broken).steps()
    yield from core.other_steps(context.venv, declared)
    yield from unmet.steps(graph, declared, context.options["overrides_known"])
