"""The rule that finds packages which were built for another torch than the locked one."""

import re
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from imgprobe.findings import Status
from imgprobe.versions import Version, parse, show
from imgtool.check import known_releases
from imgtool.check.case import Case, Verdict
from imgtool.locks.packages import Package

# This matches the versions 2.8.3+cu12torch2.8cxx11abitrue, 0.4+torch290cu128 and 2.1.2+pt210cu128.
_IN_VERSION = re.compile(r"\+.*?(?:torch|pt)\.?(?:([12])\.([0-9]+)|([12])([0-9]+))")


def torch_build(case: Case) -> Iterator[Verdict]:
    torch = case.torch_release
    if not torch:
        return
    verdicts = [verdict for package in case.venv.packages if (verdict := _mismatch(case, package, torch))]
    yield from verdicts or [Verdict("pass", None, f"No package is known to be built for another torch than {torch}.")]


def _mismatch(case: Case, package: Package, torch: str) -> Verdict | None:
    locked = parse(torch)[:2]
    named = case.named([package.name])
    evidence = {"package": package.name, "torch_version": torch}
    declared = case.resolved.torch_requirements.get((package.name, package.version))
    unmet = declared is not None and not SpecifierSet(declared).contains(show(parse(torch)))

    # Only the official wheels follow the table. A package that is built from source is built for the locked torch.
    companion = known_releases.companion_torch(package.name, parse(package.version)) if package.wheels else None
    if companion and package.index and (locked < companion.torch or (companion.exact and locked > companion.torch)):
        message = f"{named} is compiled for torch {show(companion.torch)}, and does not load with torch {torch}."
        remedy = f"Lock the {package.name} release for torch {show(locked)}, and do not override its torch requirement."
        if release := known_releases.companion_release(package.name, locked):
            remedy = f'Use "{package.name}=={show(release)}.*", which works with torch {show(locked)}.'
        return Verdict("fail", None, message, remedy, evidence)

    built_for = _built_for(package, declared if unmet else None, locked)
    if built_for and built_for != locked:
        message = f"{named} is compiled for torch {show(built_for)}, but the venv has torch {torch}."
        remedy = f"Use a build of {package.name} for torch {show(locked)}, or use torch {show(built_for)}."
        # An extension may work with a later torch, as those on torch's stable ABI do. None promises an earlier one.
        status: Status = "fail" if built_for > locked else "warn"
        if status == "warn":
            message += " Unless it uses only what both releases share, it will not import."
        return Verdict(status, None, message, remedy, evidence)
    if unmet:
        message = f"{named} requires torch{declared}, but an override locks torch {torch}."
        remedy = f"Use a release of {package.name} that accepts torch {torch}, or remove the override."
        return Verdict("warn", None, message, remedy, evidence)
    return None


def _built_for(package: Package, requirement: str | None, locked: Version) -> Version | None:
    """Return the torch that a compiled wheel was built against, from its version's tag or from its exact pin."""
    if not package.wheels or package.is_pure_python:
        return None
    if match := _IN_VERSION.search(package.version):
        if match[1]:
            return int(match[1]), int(match[2])
        major, digits = int(match[3]), match[4]
        # With no dots, 210 is 2.10 or 2.1.0, and 291 is 2.9.1.
        readings = [(major, int(digits[:length])) for length in (1, 2)]
        return min(readings, key=lambda reading: abs(reading[1] - locked[-1]))
    pins = [each.version for each in SpecifierSet(requirement or "") if each.operator == "=="]
    release = parse(pins[0])[:2] if pins else ()
    return release if len(release) == 2 else None
