"""Why an import failed, and what would fix it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from imgprobe.audit.known_libraries import DRIVER
from imgprobe.probes.imports.attempt import ImportAttempt
from imgprobe.probes.imports.distributions import DependencyGraph, Distribution
from imgprobe.system import system_libraries

_MISSING_LIBRARY = re.compile(r"(lib[\w+.-]*\.so[.0-9]*): cannot open shared object file")
# How torch, Triton, the CUDA runtime, NVML and their wrappers say that there is no GPU or no driver.
_NO_GPU = re.compile(
    r"(NVIDIA|CUDA) driver\b(?!.*too old)|No CUDA GPUs are available|no CUDA-capable device"
    r"|cudaErrorNoDevice|CUDA_ERROR_NO_DEVICE"
    r"|driver version is insufficient|cudaErrorInsufficientDriver|0 active driver|NVML Shared Library Not Found"
    r"|Driver Not Loaded|undefined symbol: (cu|nvml)[A-Z]|\blibcuda\.so|\blibnvidia-[\w-]+\.so"
    r"|(?i:\b(cuda|gpu) (is |device is |driver is )?(not available|unavailable|not found|required))"
    r"|(?i:\bno (cuda |nvidia )?(gpu|device)s? (is |are |was |were )?(available|found|detected))"
    r"|(?i:\brequires? an? (cuda |nvidia )?gpu\b)"
)
_MOST_INSPECTED = 16


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    remedy: str
    culprit: str | None = None
    """The package in whose files the import went wrong."""
    missing_libraries: tuple[str, ...] = ()


def needs_gpu(attempt: ImportAttempt) -> bool:
    if _blames_the_driver(attempt.details):
        return True
    # A package may replace the loader's error with its own, which says only that it could not load something.
    vague = re.search(r"(?i)\b(load|import)", attempt.details) and not _MISSING_LIBRARY.search(attempt.details)
    if not vague or attempt.missing_module or not attempt.frames:
        return False
    folder = os.path.dirname(os.path.realpath(attempt.frames[-1])) + "/"
    return _blames_the_driver("\n".join(why for path, why in attempt.refused.items() if path.startswith(folder)))


def _blames_the_driver(details: str) -> bool:
    """Whether an error's text blames an absent driver or GPU, and no other library."""
    missing = _MISSING_LIBRARY.findall(details)
    return all(map(DRIVER.match, missing)) and bool(missing or _NO_GPU.search(details))


def diagnose(attempt: ImportAttempt, package: Distribution | None, graph: DependencyGraph) -> Diagnosis:
    name = package.name if package else "the module"
    culprit = _owner(attempt.frames[-1], graph) if attempt.frames else None
    blamed = culprit or name
    if missing := _missing_libraries(attempt):
        cause = f"the loader cannot find {system_libraries.describe(missing)}, which {blamed} needs"
        first = _MISSING_LIBRARY.search(attempt.details)
        cause += f" ({first[0]})" if first else ""
        return Diagnosis(cause, system_libraries.remedy(missing, blamed), culprit, tuple(missing))

    cause = attempt.error if blamed == name else f"{attempt.error} (in {blamed})"
    if symbol := re.search(r"undefined symbol: \S+|version `\w+_[0-9.]+' not found", attempt.details):
        cause += "" if symbol[0] in cause else f" ({symbol[0]})"
    return Diagnosis(cause, _remedy(attempt, blamed, package, graph), culprit)


def _remedy(attempt: ImportAttempt, blamed: str, package: Distribution | None, graph: DependencyGraph) -> str:
    if attempt.error.startswith("it hung"):
        return "On a slow machine, raise --timeout. If it waits for a network or a service, list it in [imports] skip."
    if re.search(r"version `(GLIBC|CXXABI)\w*_[0-9.]+' not found", attempt.details):
        return f"Use a newer base image, or a wheel of {blamed} for an older manylinux."
    if re.search(r"undefined symbol: _Z\w*(2at|3c10|5torch)|operator \S+ does not exist", attempt.details):
        return f"Install the release of {blamed} that was built for {graph.packages.get('torch', 'this torch')}."
    if blamed in graph.packages:
        for requirement in graph.requires[blamed]:
            installed = graph.packages.get(requirement.name)
            if not installed or not requirement.accepts(installed.version):
                have = f"{installed} is installed" if installed else "it is not installed"
                return f'Install "{requirement}": {blamed} requires that, and {have}.'
    top = attempt.missing_module.partition(".")[0]
    if top and not any(top in each.modules for each in graph.packages.values()):
        return f"Add the package that provides the module `{top}` to the project's dependencies."
    named = [each for each in graph.packages.values() if each.name != blamed and _is_named(each, attempt)]
    # Of several wheels that make up one module, one is enough to name.
    named = list({tuple(each.modules[:1]) or each.name: each for each in reversed(named)}.values())
    if package and package.name != blamed and package not in named:
        named.append(package)
    if named:
        others = " and ".join(map(str, named[:3]))
        return f"Choose releases of {graph.packages.get(blamed, blamed)} and {others} that work together."
    return (
        f"Use another release of {blamed}, or fix what the error names. If it is never used, list it in [imports] skip."
    )


def _is_named(package: Distribution, attempt: ImportAttempt) -> bool:
    words = set(re.findall(r"(?<=['\"])\w+(?=[.'\"])|\b\w+(?:-\w+)+", attempt.error))
    return package.name in words or not words.isdisjoint(package.modules)


def _owner(path: str, graph: DependencyGraph) -> str | None:
    for package in graph.packages.values():
        if path.startswith(package.site + "/") and os.path.relpath(path, package.site) in package.files:
            # torch only passes on the loader's error about another package's library.
            return None if path.endswith("/torch/_ops.py") else package.name
    return None


def _missing_libraries(attempt: ImportAttempt) -> list[str]:
    """The loader names only the first library that it lacks, and a remedy must bring them all."""
    missing = _MISSING_LIBRARY.findall(attempt.details)
    if missing and shutil.which("ldd"):
        refused = [path for path, reason in attempt.refused.items() if any(name in reason for name in missing)]
        for path in refused[:_MOST_INSPECTED]:
            listing = subprocess.run(["ldd", path], capture_output=True, text=True, errors="replace").stdout
            missing += [x for x in re.findall(r"(\S+) => not found", listing) if system_libraries.apt_package(x)]
    return [name for name in dict.fromkeys(missing) if not DRIVER.match(name)]
