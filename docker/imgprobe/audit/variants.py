"""Libraries that are alternatives to each other: one for each torch, CUDA, GPU or version of a system library.

A package loads one of them. They are told by their paths, which differ only in numbers or in words such as `cpu`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from imgprobe import versions
from imgprobe.audit.survey import Library, Site
from imgprobe.cuda_libraries import cuda_major
from imgprobe.versions import Version

_VARYING = re.compile(
    r"(?<![a-z])(?:cpu|cuda|cu|gpu|rocm|hip|xpu|ampere|hopper|blackwell|sm)(?![a-z])[-_]?(?:[0-9][0-9._]*[af]?)?"
    r"|(?<=[-_/])[0-9]+[af](?![a-z])|[0-9]+"
)
_FOR_CUDA = re.compile(r"(?<![a-z])cu(?:da)?[-_]?(1[1-9])[._]?([0-9])?(?![0-9])")
_FOR_TORCH = re.compile(r"(?:torch|(?<![a-z])pt)[-_]?([12])[._]?([0-9]{1,2})(?![0-9])")
_FOR_PYTHON = re.compile(r"\.cpython-(3)([0-9]+)")
_FOR_OTHER_VENDOR = re.compile(r"(?<![a-z])(rocm|hip|xpu)(?![a-z])")
_FOR_GPU = re.compile(r"(?<![a-z])(sm[-_]?[0-9]{2,3}|ampere|hopper|blackwell)|[-_/][0-9]{2,3}[af](?![a-z])")


@dataclass(frozen=True)
class Stack:
    """The versions by which packages choose among their alternatives. Each is empty where it is not known."""

    torch: Version = ()
    cuda: Version = ()
    python: Version = ()

    @classmethod
    def of(cls, site: Site | None) -> Stack:
        if not site:
            return cls()
        installed = {owner.name: owner.version for owner in site.owners}
        major = cuda_major(installed)
        runtime = installed.get("nvidia-cuda-runtime-cu12" if major == 12 else "nvidia-cuda-runtime", "")
        cuda = versions.parse(runtime)[:2] or ((major,) if major else ())
        python = versions.parse(site.path.rpartition("/python")[2])
        return cls(versions.parse(installed.get("torch", ""))[:2], cuda, python)


def _name(library: Library) -> str:
    """Its path within its package, so that the folders above do not count."""
    return re.sub(r".*(-packages|\.whl)/", "", library.path).lower()


def family(library: Library) -> tuple[str, str]:
    """Equal for the alternatives of one library, even if they come in wheels such as NAME-cu12 and NAME-cu13."""
    package = library.owner.name if library.owner else ""
    # A package may keep a library under its plain name beside NAME_cu12 and NAME_cu13.
    name = re.sub(r"[-_]cu1[1-9](?![a-z0-9])", "", _name(library).partition(".so")[0])
    return _VARYING.sub("#", package), _VARYING.sub("#", name)


def families(libraries: Iterable[Library]) -> dict[tuple[str, str], list[Library]]:
    found: dict[tuple[str, str], list[Library]] = {}
    for library in libraries:
        found.setdefault(family(library), []).append(library)
    return found


def is_for_one_gpu(library: Library) -> bool:
    return bool(_FOR_GPU.search(_name(library)))


def is_for_cpu(library: Library) -> bool:
    """Such a variant loads where the one for CUDA does not, and is no substitute for it."""
    return bool(re.search(r"(?<![a-z])cpu(?![a-z])", _name(library)))


def cuda_in_name(library: Library) -> Version:
    match = _FOR_CUDA.search(f"{_name(library)} {library.owner.name if library.owner else ''}")
    return tuple(int(number) for number in match.groups() if number) if match else ()


def fits(library: Library, stack: Stack) -> bool | None:
    """Whether its name says that it is for this torch, CUDA and Python. None if it does not settle that."""
    verdicts: list[bool | None] = [False] if _FOR_OTHER_VENDOR.search(_name(library)) else []
    if (python := _FOR_PYTHON.search(library.path)) and len(stack.python) > 1:
        verdicts.append(None if (3, int(python[2])) == stack.python[:2] else False)
    if (torch := _FOR_TORCH.search(_name(library))) and len(stack.torch) > 1:
        verdicts.append((int(torch[1]), int(torch[2])) == stack.torch)
    if (cuda := cuda_in_name(library)) and stack.cuda:
        if cuda[0] != stack.cuda[0]:
            verdicts.append(False)
        elif cuda == stack.cuda[: len(cuda)]:
            verdicts.append(True)
    if False in verdicts:
        return False
    return True if True in verdicts else None


def all_for_other_cuda(members: list[Library], stack: Stack) -> list[Library]:
    """The members with device code, if there are several and each is named for another CUDA than the venv's."""
    with_code = [each for each in members if each.binary.fatbins]
    majors = {cuda_in_name(each)[:1] for each in with_code}
    return with_code if stack.cuda and with_code[1:] and majors.isdisjoint([(), stack.cuda[:1]]) else []


def candidates(members: list[Library], stack: Stack) -> list[Library]:
    """The members of a family that the package may choose here."""
    if len(members) == 1:
        return members
    chosen = [each for each in members if fits(each, stack)]
    return chosen or [each for each in members if fits(each, stack) is None]
