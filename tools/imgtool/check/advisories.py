"""The rules that compare a venv with the advisories: combinations of releases that are known to be bad."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet

from imgprobe import arch
from imgprobe.gpus import Gpu
from imgprobe.versions import parse
from imgtool.check.case import Case, Verdict
from imgtool.config.advisory import Advisory

# This advisory is reported as check.pairs, the id that existing waivers and baselines know it by.
_PAIR = "te-2.21-torch-2.16"


def pairs(case: Case) -> Iterator[Verdict]:
    case = case.with_base
    verdicts = [v for each in case.resolved.advisories if each.id == _PAIR for v in _verdicts(case, each, None)]
    yield from verdicts or [
        Verdict("pass", None, "Transformer Engine and torch are not a pair that is known to be bad.")
    ]


def advisory(case: Case) -> Iterator[Verdict]:
    case = case.with_base
    advisories = [each for each in case.resolved.advisories if each.id != _PAIR]
    verdicts = [v for each in advisories for v in _verdicts(case, each, f"check.advisory.{each.id}")]
    yield from verdicts or [Verdict("pass", None, f"None of {len(advisories)} advisories applies.")]


def _verdicts(case: Case, entry: Advisory, finding_id: str | None) -> Iterator[Verdict]:
    matches = _matches(case, entry.packages)
    if not all(matches) or any(_matches(case, entry.unless)):
        return
    # The patch release is the base image's to choose, so only the minor release is compared.
    if not _within(case.venv.python, entry.python):
        return
    names = list(dict.fromkeys(name for found in matches for name in found))
    python = f", for Python {case.venv.python}" if entry.python else ""
    message = f"The venv has {case.named(names)}{python}. {entry.reason} Source: {entry.source}"
    evidence = {"advisory": entry.id, "source": entry.source, "packages": names}
    gpus: list[Gpu | None] = [None]
    if entry.arch:
        gpus = [gpu for gpu in arch.parse(entry.arch).gpus if gpu in case.gpus]
    for gpu in gpus:
        yield Verdict(entry.severity, gpu, message, entry.remedy, evidence, finding_id)


def _matches(case: Case, ranges: Mapping[str, str]) -> list[list[str]]:
    """Return the locked packages that each name and range matches."""
    return [
        [name for name, version in case.venv.versions.items() if fnmatchcase(name, pattern) and _within(version, text)]
        for pattern, text in ranges.items()
    ]


def _within(version: str, text: str) -> bool:
    if not text:
        return True
    # A local package may work its version out only when it is built.
    if not parse(version):
        return False
    return SpecifierSet(text).contains(version, prereleases=True)
