"""Compares what each package declares that it requires with what is installed."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from imgprobe.declarations import Declarations
from imgprobe.findings import Status
from imgprobe.harness.steps import Outcome, Step
from imgprobe.probes.imports.distributions import DependencyGraph, Distribution
from imgprobe.requirements import Requirement

_ID = "imports.requirements"


def steps(graph: DependencyGraph, declared: Declarations, overrides_known: bool) -> Iterator[Step]:
    """One step for each requirement that is unmet, or one that says that none is."""
    used = graph.closure(graph.direct(declared.direct))
    unmet: dict[str, list[tuple[Distribution, Requirement]]] = {}
    for name in sorted(used):
        for requirement in graph.requires[name]:
            installed = graph.packages.get(requirement.name)
            if not installed or not requirement.accepts(installed.version):
                unmet.setdefault(requirement.name, []).append((graph.packages[name], requirement))
    for name, wishes in unmet.items():
        outcome = _outcome(name, graph.packages.get(name), wishes, declared, overrides_known)
        yield Step.settled(_ID, None, outcome, subject=name)
    if used and not unmet:
        yield Step.settled(_ID, None, Outcome(f"The declared requirements of all {len(used)} packages are met."))


def _outcome(
    name: str,
    installed: Distribution | None,
    wishes: list[tuple[Distribution, Requirement]],
    declared: Declarations,
    overrides_known: bool,
) -> Outcome:
    asked = "; ".join(f"{package} requires {requirement}" for package, requirement in wishes[:4])
    if wishes[4:]:
        asked += f"; {len(wishes) - 4} more packages require it too"
    message = f"{asked}, but {f'{installed} is installed' if installed else 'it is not installed'}."
    specifier = ",".join(dict.fromkeys(each.specifier for _, each in wishes if each.specifier))
    remedy = f'Install "{name}{specifier}".'

    status: Status = "warn"
    if name in declared.overridden or all(package.name in declared.restated for package, _ in wishes):
        message += " The project overrides that requirement."
        remedy = f"If {wishes[0][0].name} misbehaves, remove the override of {name} and run `uv lock`."
    elif overrides_known and any(map(_is_in_this_venv, (package for package, _ in wishes))):
        status = "fail"
        remedy += f" If the mismatch is intended, list {name} in the project's [tool.uv] override-dependencies."
    else:
        message += " Whoever built this environment may have intended that."
    evidence = {
        "package": name,
        "installed": installed.version if installed else None,
        "required_by": {package.name: str(requirement) for package, requirement in wishes},
    }
    return Outcome(message, status, evidence, remedy)


def _is_in_this_venv(package: Distribution) -> bool:
    """A venv may also see the packages of a base image, whose authors chose their own versions."""
    return package.site.startswith(sys.prefix + "/")
