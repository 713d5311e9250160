"""Findings about libraries that cannot be loaded, weighed by whether their packages load them."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from imgprobe import versions
from imgprobe.audit import variants
from imgprobe.audit.linking import Linker, LinkFault
from imgprobe.audit.settlement import UNSETTLED
from imgprobe.audit.survey import Library, Owner, Site, Survey
from imgprobe.audit.usage import Usage, UsageReader
from imgprobe.audit.variants import Stack
from imgprobe.binaries.elf import EM_CUDA, MACHINES
from imgprobe.findings import Finding, Status
from imgprobe.system import system_libraries

# NVIDIA recommends kernels with pages of this size for Grace.
_GRACE_PAGE = 65536


def small_pages(libraries: Iterable[Library]) -> Iterator[Finding]:
    for library in {each.owner: each for each in libraries if _refuses_large_pages(each)}.values():
        if library.owner:
            message = (
                f"{library.title} has a jemalloc for pages of {(library.binary.jemalloc_page or 0) >> 10} KB. "
                'With the 64 KB pages of most Grace systems it aborts: "Unsupported system page size".'
            )
            remedy = (
                f"If `getconf PAGESIZE` on your nodes prints 65536, use another release of {library.owner.name}, "
                "or build it from source with JEMALLOC_SYS_WITH_LG_PAGE=16."
            )
            evidence = {"package": library.owner.name}
            yield Finding("audit.page-size", "warn", None, "read", library.path, message, remedy, evidence)


def _refuses_large_pages(library: Library) -> bool:
    return 0 < (library.binary.jemalloc_page or 0) < _GRACE_PAGE


def foreign_cpus(site: Site, machines: Collection[int]) -> Iterator[Finding]:
    """A debugger, say, may carry helpers for other CPUs beside its own, so a package needs only one that suits."""
    if not machines:
        return
    libraries = [each for each in site.libraries if each.binary.machine != EM_CUDA]
    settled = {each.owner for each in libraries if each.binary.machine in machines}
    wanted = " or ".join(MACHINES.get(machine, f"CPU {machine}") for machine in machines)
    for library in libraries:
        if library.owner not in settled:
            settled.add(library.owner)
            has = MACHINES.get(library.binary.machine, f"CPU {library.binary.machine}")
            message = f"{library.title} is for {has}, and the system that is to run it is {wanted}."
            yield Finding("audit.cpu", "fail", None, "read", library.path, message, f"Install its wheel for {wanted}.")


@dataclass(frozen=True)
class LoadingJudge:
    survey: Survey
    site: Site
    linker: Linker
    usage: UsageReader
    libraries: list[Library]
    """Those of the site that are for the system's CPU."""

    def findings(self) -> Iterator[Finding]:
        warnings: dict[tuple[Owner | None, str, bool], list[Finding]] = {}
        for members in variants.families(self.libraries).values():
            for library, finding in self._of_family(members):
                if finding.status == "fail":
                    yield finding
                else:
                    warnings.setdefault((library.owner, finding.id, finding.details.side_module), []).append(finding)
        for (owner, _, _), group in warnings.items():
            yield from [_merged(owner, group)] if owner else group

    def _of_family(self, members: list[Library]) -> Iterator[tuple[Library, Finding]]:
        stack = Stack.of(self.site)
        for_other_cuda = variants.all_for_other_cuda(members, stack)
        if for_other_cuda and all(map(self.linker.fault, for_other_cuda)):
            yield for_other_cuda[-1], _no_variant(for_other_cuda, stack)
            return
        candidates = variants.candidates(members, stack)
        faults = [(each, self.linker.fault(each)) for each in candidates or members]
        one_works = any(fault is None and not variants.is_for_cpu(each) for each, fault in faults)
        has_variants = len({id(each.binary) for each in members}) > 1
        for library, fault in faults:
            if fault is None:
                continue
            finding, usage = self._finding(library, fault), self.usage.of(library)
            # Variants in folders of their own share a name, so an import of that name does not say which is loaded.
            imported_by_name = usage is Usage.REQUIRED and len(candidates) == len(members)
            if not has_variants or imported_by_name:
                yield library, self._weighed(library, finding, usage)
            elif one_works:
                continue
            elif candidates:
                yield library, self._weighed(library, finding, usage)
            else:
                yield library, _unsettled(finding, f" None of its {len(members)} variants is for this venv.")

    def _weighed(self, library: Library, finding: Finding, usage: Usage) -> Finding:
        if finding.status == "warn":
            return _unsettled(finding)
        if self.usage.is_main(library):
            return finding
        others_load = any(self.linker.fault(each) is None for each in self._other_parts(library))
        if usage is Usage.REQUIRED:
            # The module that requires it may itself be one that the package can do without.
            finding.evidence["one_of_several"] = others_load
            return finding
        if others_load:
            finding.evidence["loaded_on_demand"] = usage is Usage.CONDITIONAL
            if self.usage.is_side_module(library):
                finding.evidence["side_module"] = True
            return _unsettled(finding, " The package's other libraries load.")
        if usage is Usage.CONDITIONAL and not library.binary.fatbins and not self.linker.uses_gpu(library):
            finding.evidence["loaded_on_demand"] = True
            return _unsettled(finding, " The package may do without it.")
        finding.evidence["optional"] = True
        return finding

    def _other_parts(self, library: Library) -> Iterator[Library]:
        """The package's libraries that do another job. The copies that auditwheel bundles are not among them."""
        for other in self.libraries:
            is_part = other.owner == library.owner and ".libs/" not in other.path and not variants.is_for_cpu(other)
            if is_part and variants.family(other) != variants.family(library):
                yield other

    def _finding(self, library: Library, fault: LinkFault) -> Finding:
        package = library.owner.name if library.owner else ""
        evidence: dict[str, Any] = {"package": package} if package else {}
        if fault.missing:
            message = f"{library.title} needs {', '.join(fault.missing)}, which the loader cannot find."
            stems = [name.partition(".so")[0] for name in fault.missing]
            if fault.certain and (present := [name for stem in stems for name in self.linker.versions_of(stem)]):
                message += f" The venv has {', '.join(present)}."
            remedy = system_libraries.remedy(fault.missing, package)
            evidence["missing"] = list(fault.missing)
        elif fault.version and fault.provider:
            message = f"{library.title} needs {fault.version}, which {fault.provider.path} is too old to have."
            remedy = "Use a newer base image, or a wheel for an older manylinux."
            if fault.kind != "glibc":
                remedy = self._newer(fault.provider, package)
            evidence["version"] = fault.version
        else:
            count, first = len(fault.undefined), fault.undefined[0][:200]
            message = f"{library.title} uses {count} symbol(s) that nothing defines, such as {first}."
            remedy = (
                "It was built against another release of torch or of a library that it needs. "
                f"Install a build of {package or 'it'} for the releases in this venv, or rebuild it against them."
            )
            if fault.provider:
                message += f" {fault.provider.path} should define it."
                remedy = self._newer(fault.provider, package)
            evidence["undefined"] = list(fault.undefined[:20])
        status: Status = "fail" if fault.certain else "warn"
        return Finding(f"audit.{fault.kind}", status, None, "read", library.path, message, remedy, evidence)

    def _newer(self, provider: Library, package: str) -> str:
        """The remedy for a library that is older than the one that the package was built against."""
        name = posixpath.basename(provider.path)
        owner = next((each.owner for each in self.site.libraries if each.binary is provider.binary), None)
        if not owner:
            return f"Upgrade {name}, or keep {posixpath.dirname(provider.path)} off the library search path."
        pins = [f"{other} pins it ({pin})" for other, pin in self.survey.pins(self.site, owner.name)]
        pinned = f" {'; '.join(pins)}, so that takes an entry in [tool.uv] override-dependencies." if pins else ""
        return (
            f"It needs a newer {name} than {owner} has. Upgrade {owner.name}.{pinned} "
            f"Or use a release of {package or 'the package'} that was built against {owner.version}."
        )


def _no_variant(members: list[Library], stack: Stack) -> Finding:
    owner, releases = members[-1].owner, sorted({variants.cuda_in_name(each) for each in members})
    name, has = owner.name if owner else "the package", ", ".join(map(versions.show, releases))
    message = f"{owner or 'The package'} has libraries for CUDA {has}, and none for this venv's CUDA {stack.cuda[0]}."
    remedy = f"Use a release of {name} that supports CUDA {stack.cuda[0]}, or a torch for CUDA {releases[-1][0]}."
    evidence = {"package": name, "files": [each.path for each in members]}
    return Finding("audit.libraries", "fail", None, "read", members[-1].path, message, remedy, evidence)


def _unsettled(finding: Finding, reason: str = "") -> Finding:
    return replace(finding, status="warn", message=f"{finding.message}{reason}{UNSETTLED}")


def _merged(owner: Owner, group: list[Finding]) -> Finding:
    """One warning for all of a package's libraries that have the same kind of fault."""
    first = next((each for each in group if each.details.loaded_on_demand), group[0])
    if len(group) == 1:
        return first
    evidence = {**first.evidence, "files": [each.subject for each in group]}
    if missing := list(dict.fromkeys(name for each in group for name in each.details.missing)):
        needs = system_libraries.describe(missing)
        message = f"{len(group)} libraries of {owner} need {needs}, which the loader cannot find.{UNSETTLED}"
        remedy = system_libraries.remedy(missing, owner.name)
        return replace(first, message=message, remedy=remedy, evidence={**evidence, "missing": missing})
    more = f" {len(group) - 1} more of the package's libraries have such a fault.{UNSETTLED}"
    return replace(first, message=first.message.replace(UNSETTLED, more), evidence=evidence)
