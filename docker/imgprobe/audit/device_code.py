"""One finding for each library that holds device code, and each target."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from imgprobe import drivers
from imgprobe.audit import known, rule
from imgprobe.audit.binary import Binary
from imgprobe.audit.rule import Verdict
from imgprobe.audit.survey import Library, Owner, Survey
from imgprobe.elf import EM_CUDA, MACHINES
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.versions import Version, show

ID = "audit.device-code"
_MEANING = {
    "native": "has native code for {sm}",
    "family": "has family code that loads on {sm}",
    "compatible": "has code of an earlier GPU that loads on {sm}",
    "ptx-only": "has only PTX for {sm}, which the driver must compile at first use",
    "empty": "holds no kernel",
    "missing": "has no code that loads on {sm}",
    "stranded": "has kernels for an earlier GPU alone, which do not load on {sm}, in {affected} of its {total} fatbins",
    "hole": "has code for other GPUs and none for {sm} in {affected} of its {total} fatbins",
    "partial": "has no code for {sm} in {affected} of its {total} fatbins",
    "generic": "gives {sm} generic code where an earlier GPU gets its own, in {affected} of its {total} fatbins",
}


def findings(survey: Survey, subject: str, gpus: Sequence[Gpu], driver: Version | None) -> Iterator[Finding]:
    libraries = _distinct(survey.libraries)
    for gpu in gpus:
        verdicts = [(each, rule.judge(each.binary.fatbins, gpu, _is_strict(each.owner), driver)) for each in libraries]
        serving = {known_as for each, verdict in verdicts if verdict.loading and (known_as := _optional(each))}
        for library, verdict in verdicts:
            yield _finding(library, verdict, gpu, driver, serving, survey.named)
    if not libraries:
        message = f"No device code was found, in {len(survey.libraries)} binaries. That proves nothing about any GPU."
        yield Finding(ID, "skip", None, "read", subject, message)

    compiled = {each.owner for each in libraries}
    for owner in {
        owner for site in survey.sites.values() for owner in site.owners if owner.has_cuda_sources
    } - compiled:
        message = "It was built from sources that include CUDA, and holds no device code."
        remedy = (
            "Unless it compiles at run time, its build found no GPU or no nvcc: see how to force a CUDA build of it."
        )
        yield Finding("audit.source-build", "warn", None, "read", str(owner), message, remedy)


def _distinct(libraries: Sequence[Library]) -> list[Library]:
    """Each file once. Loose cubins are each for one GPU by design, so a package's count as one, as do the rest."""
    files: dict[int, Library] = {}
    for library in libraries:
        if library.binary.fatbins and (id(library.binary) not in files or not files[id(library.binary)].owner):
            files[id(library.binary)] = library
    loose: dict[Owner | None, list[Library]] = {}
    found = []
    for library in files.values():
        if library.binary.machine == EM_CUDA:
            loose.setdefault(library.owner, []).append(library)
        else:
            found.append(library)
    for group in loose.values():
        together = Binary(EM_CUDA, [fatbin for each in group for fatbin in each.binary.fatbins])
        found.append(Library(posixpath.commonpath([each.path for each in group]), together, group[0].owner))
    return sorted(found, key=lambda library: library.path)


def _is_strict(owner: Owner | None) -> bool:
    return owner is not None and (owner.built_here or owner.name in known.STRICT)


def _optional(library: Library) -> known.Optional | None:
    name = library.owner.name if library.owner else None
    return next(
        (each for each in known.OPTIONAL if each.package == name and re.search(each.pattern, library.path)), None
    )


def _finding(
    library: Library, verdict: Verdict, gpu: Gpu, driver: Version | None, serving: set[known.Optional], named: set[str]
) -> Finding:
    fatbins, owner = library.binary.fatbins, library.owner
    codes = sorted({code for fatbin in set(fatbins) for code in fatbin.codes})
    holds = list(dict.fromkeys(map(str, codes)))
    said = _MEANING[verdict.name].format(sm=gpu.sm, affected=verdict.affected, total=len(fatbins))
    message = f"{posixpath.basename(library.path)}{f' of {owner}' if owner else ''} {said}."
    remedy = None
    if verdict.status == "warn" and owner and (why := known.EXPECTED.get((owner.name, verdict.name))):
        verdict, message = replace(verdict, status="pass"), f"{message} That is expected: {why}."
    if verdict.status in ("fail", "warn"):
        message += f" It holds {', '.join(holds)}."
        remedy = known.remedy(owner.name if owner else "", gpu)
        isa = min((code.isa for code in codes if code.ptx and rule.kind(code, gpu)), default=())
        if isa and (verdict.name == "ptx-only" or (driver and driver[0] < drivers.for_ptx(isa))):
            message += f" Its PTX {show(isa)} needs driver {drivers.for_ptx(isa)} or later."

    optional = _optional(library)
    if verdict.status == "fail" and optional and (optional in serving or not optional.needs_sibling):
        verdict, message = replace(verdict, status="warn"), f"{message} That may be harmless: {optional.reason}."
    elif verdict.status == "fail" and library.binary.machine == EM_CUDA and library.path not in named:
        verdict, message = replace(verdict, status="warn"), f"{message} Loose cubins are often only a cache."
    elif verdict.name == "ptx-only" and owner and owner.built_here:
        # nvcc's default, which is what a build falls back on when it ignores the targets.
        verdict = replace(verdict, status="fail")
    evidence = {
        "cpu": MACHINES.get(library.binary.machine),
        "package": owner.name if owner else None,
        "version": owner.version if owner else None,
        "verdict": verdict.name,
        "fatbins": len(fatbins),
        "loading": verdict.loading,
        "affected": verdict.affected,
        "holds": holds,
    }
    return Finding(ID, verdict.status, gpu.arch, "read", library.path, message, remedy, evidence)
