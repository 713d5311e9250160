"""The venv's packages import, for the user who is running them, and have the versions that they ask of each other."""

from __future__ import annotations

from collections.abc import Iterator

from imgprobe import declarations
from imgprobe.harness.steps import Context, Step
from imgprobe.probes.imports import core, unmet
from imgprobe.probes.imports.distributions import DependencyGraph
from imgprobe.probes.imports.importer import PackageImporter


def steps(context: Context) -> Iterator[Step]:
    declared = declarations.parse(context.options["declarations"])
    graph = DependencyGraph.of_this_python()
    # Each package is imported in a fork that has torch already, and nothing else.
    yield from core.torch_steps(context.venv, declared)
    yield from PackageImporter(context, graph, declared).steps()
    yield from core.other_steps(context.venv, declared)
    yield from unmet.steps(graph, declared, context.options["overrides_known"])
