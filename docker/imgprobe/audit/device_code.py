"""One finding for each library that contains device code, and each target."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from imgprobe import drivers
from imgprobe.audit import coverage, known_libraries, variants
from imgprobe.audit.coverage import Coverage
from imgprobe.audit.settlement import UNSETTLED
from imgprobe.audit.survey import Library, Owner, Survey
from imgprobe.audit.usage import Usage, UsageReader
from imgprobe.audit.variants import Stack
from imgprobe.binaries.binary import Binary
from imgprobe.binaries.elf import EM_CUDA, MACHINES
from imgprobe.findings import Finding, Status
from imgprobe.gpus import Gpu
from imgprobe.versions import Version, show

ID = "audit.device-code"
# From Hopper on, packages ship parts that are written for one generation of GPUs.
_FIRST_SPECIALISED_MAJOR = 9
_MEANING = {
    "native": "has native code for {sm}",
    "family": "has family code that loads on {sm}",
    "compatible": "has code of an earlier GPU that loads on {sm}",
    "ptx-only": "has only PTX for {sm}, which the driver must compile at first use",
    "empty": "contains no kernel",
    "missing": "has no code that loads on {sm}",
    "stranded": "has kernels for an earlier GPU alone, which do not load on {sm}, in {affected} of its {total} fatbins",
    "hole": "has code for other GPUs and none for {sm} in {affected} of its {total} fatbins",
    "partial": "has no code for {sm} in {affected} of its {total} fatbins",
    "generic": "gives {sm} generic code where an earlier GPU gets its own, in {affected} of its {total} fatbins",
}


def findings(
    survey: Survey, usage: UsageReader, subject: str, gpus: Sequence[Gpu], driver: Version | None
) -> Iterator[Finding]:
    libraries = _distinct(survey.libraries)
    sites = {id(library): site for site in survey.sites.values() for library in site.libraries}
    for gpu in gpus:
        verdicts = {x.path: coverage.judge(x.binary.fatbins, gpu, _is_strict(x.owner), driver) for x in libraries}
        for library in libraries:
            site = sites.get(id(library))
            finding = _finding(library, verdicts[library.path], gpu, driver, survey.named, Stack.of(site))
            if finding.status in ("fail", "warn") and library.owner and library.binary.machine != EM_CUDA:
                neighbours = [each for each in libraries if sites.get(id(each)) is site]
                finding = _weighed(finding, library, neighbours, verdicts, gpu, Stack.of(site), usage)
            yield finding
            if finding.status != "fail":
                yield from _compiled_away(library, gpu)
    if not libraries:
        message = f"No device code was found, in {len(survey.libraries)} binaries. That proves nothing about any GPU."
        yield Finding(ID, "skip", None, "read", subject, message)

    compiled = {each.owner for each in libraries}
    for owner in {each for site in survey.sites.values() for each in site.owners if each.has_cuda_sources} - compiled:
        # A package that installs its CUDA sources and no extension compiles them at run time.
        if any(survey.sources(owner, ".cu")) and not any(each.owner == owner for each in survey.libraries):
            continue
        message = "It was built from sources that include CUDA, but contains no device code."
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
    return owner is not None and (owner.built_here or owner.name in known_libraries.STRICT)


def _weighed(
    finding: Finding,
    library: Library,
    neighbours: Sequence[Library],
    verdicts: Mapping[str, Coverage],
    gpu: Gpu,
    stack: Stack,
    usage: UsageReader,
) -> Finding:
    """A fault in a library counts only as far as its package would use that library on the GPU."""

    def excused(status: Status, reason: str, **evidence: object) -> Finding:
        message, remedy = f"{finding.message} {reason}", None if status == "skip" else finding.remedy
        return replace(
            finding, status=status, message=message, remedy=remedy, evidence={**finding.evidence, **evidence}
        )

    def serves(other: Library) -> bool:
        verdict = verdicts[other.path]
        return other is not library and verdict.status in ("pass", "warn") and verdict.name != "ptx-only"

    members = [each for each in neighbours if variants.family(each) == variants.family(library)]
    candidates = variants.candidates(members, stack)
    if candidates and not any(each is library for each in candidates):
        return excused("skip", "The package has another variant of it for this venv's torch or CUDA.")
    if variants.all_for_other_cuda(members, stack) and _needs_other_runtime(library, stack):
        return excused("skip", "No variant of it is for this venv's CUDA, which `audit.libraries` judges.")
    if finding.status != "fail":
        return finding

    majors = {code.capability // 10 for fatbin in library.binary.fatbins for code in fatbin.codes}
    for_other_gpus = gpu.capability // 10 not in majors and min(majors) >= _FIRST_SPECIALISED_MAJOR
    if serving := list(filter(serves, candidates)):
        reason = f"Its variant {posixpath.basename(serving[0].path)} has such code.{UNSETTLED}"
        if variants.is_for_one_gpu(library):
            return excused("warn", reason, for_other_gpus=True)
        if usage.of(library) is not Usage.REQUIRED:
            return excused("warn", reason, serving_alternatives=[each.path for each in serving])

    parts = (x for x in neighbours if x.owner == library.owner and variants.family(x) != variants.family(library))
    others_serve = any(map(serves, parts))
    name = library.owner.name if library.owner else ""
    for optional in known_libraries.OPTIONAL:
        if optional.package == name and re.search(optional.pattern, library.path):
            return excused("warn", f"That may be harmless: {optional.reason}.", for_other_gpus=for_other_gpus)
    named_for_others = for_other_gpus and variants.is_for_one_gpu(library)
    if others_serve and not usage.is_main(library) and (named_for_others or usage.of(library) is not Usage.REQUIRED):
        reason = f"It appears to be an optional part, and the package's other libraries do have code for {gpu.sm}."
        return excused("warn", reason + UNSETTLED, for_other_gpus=for_other_gpus)
    return finding


def _needs_other_runtime(library: Library, stack: Stack) -> bool:
    needed = library.binary.linkage.needed if library.binary.linkage else []
    return any(name.startswith("libcudart.so.") and name != f"libcudart.so.{stack.cuda[0]}" for name in needed)


def _compiled_away(library: Library, gpu: Gpu) -> Iterator[Finding]:
    stubs = [
        stub for fatbin in library.binary.fatbins for stub in fatbin.stubs if stub.code.capability == gpu.capability
    ]
    if stubs:
        stub = stubs[0]
        message = (
            f"{library.title} has {len(stubs)} kernel(s) that are nearly empty for {gpu.sm}: {stub.kernel[:120]} has "
            f"{stub.size} bytes of code for {stub.code}, and {stub.full_size} for {stub.full_code}. "
            "Such a kernel launches and computes nothing, or traps."
        )
        remedy = f"Look for a test of __CUDA_ARCH__ in its source that leaves out {gpu.capability * 10}."
        evidence = {"package": library.owner and library.owner.name, "kernels": [each.kernel for each in stubs[:20]]}
        yield Finding("audit.empty-kernel", "warn", gpu.arch, "read", library.path, message, remedy, evidence)


def _finding(
    library: Library, verdict: Coverage, gpu: Gpu, driver: Version | None, named: set[str], stack: Stack
) -> Finding:
    fatbins, owner = library.binary.fatbins, library.owner
    codes = sorted({code for fatbin in set(fatbins) for code in fatbin.codes})
    holds = list(dict.fromkeys(map(str, codes)))
    said = _MEANING[verdict.name].format(sm=gpu.sm, affected=verdict.affected, total=len(fatbins))
    message = f"{library.title} {said}."
    remedy, only_slower = None, verdict.name == "generic"
    if verdict.status == "warn" and owner and (why := known_libraries.EXPECTED.get((owner.name, verdict.name))):
        verdict, message = replace(verdict, status="pass"), f"{message} That is expected: {why}."
    if verdict.status in ("fail", "warn"):
        message += f" It contains {', '.join(holds)}."
        remedy = known_libraries.remedy(owner.name if owner else "", gpu)
        isa = min((code.isa for code in codes if code.ptx and coverage.kind(code, gpu)), default=())
        if isa and (verdict.name == "ptx-only" or (driver and driver[0] < drivers.for_ptx(isa))):
            message += f" Its PTX {show(isa)} needs driver {drivers.for_ptx(isa)} or later."
            # Then no node that can run the venv's CUDA lacks the driver for it.
            only_slower = bool(stack.cuda) and drivers.for_ptx(isa) <= drivers.for_cuda(stack.cuda[0])

    if verdict.status == "fail" and library.binary.machine == EM_CUDA and library.path not in named:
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
    if only_slower and verdict.status == "warn":
        evidence["only_slower"] = True
    return Finding(ID, verdict.status, gpu.arch, "read", library.path, message, remedy, evidence)
