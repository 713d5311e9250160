"""Rules about nvcc: whether its locked parts work together, and whether the source builds that need it have it."""

from collections.abc import Iterator
from dataclasses import replace

from imgprobe.versions import Version, parse, show
from imgtool.check import base_image, cuda_majors, known_releases
from imgtool.check.case import Case, Verdict, listed
from imgtool.locks import Package
from imgtool.plan import toolkits
from imgtool.plan.inputs import NvccNeed, NvccUse

_TILE_COMPILER = "nvidia-cuda-tileiras"


def _toolkit_line(case: Case) -> str:
    """Return the requirement for a whole toolkit. It follows the CUDA runtime, because torch pins that."""
    locked = (case.venv.versions[name] for name in (toolkits.RUNTIME, toolkits.NVCC) if name in case.venv.versions)
    return f'"{toolkits.REQUIREMENT}=={show(parse(next(locked, "13"))[:2])}.*"'


def _fault(part: str, release: Version, nvcc: Version) -> str | None:
    """Say what goes wrong when nvcc meets a part of another release, as seen by compiling with NVIDIA's wheels."""
    if release == nvcc:
        return None
    if part == toolkits.NVVM and release > nvcc:
        return 'every compile stops with "Unsupported .version"'
    if part == toolkits.NVVM and known_releases.differ_in_nvvm_options(release, nvcc):
        return 'every compile stops with "invalid option"'
    if part in (toolkits.CRT, toolkits.NVVM) and known_releases.differ_in_launch_macro(release, nvcc):
        return "every kernel stops with an error in the macro __cudaLaunch"
    if part == toolkits.RUNTIME:
        return (
            'code that uses CUB, Thrust or libcu++ stops with "CUDA compiler and CUDA toolkit headers are incompatible"'
        )
    return None


def toolkit(case: Case) -> Iterator[Verdict]:
    locked = case.venv.versions
    if toolkits.NVCC not in locked:
        return
    release = parse(locked[toolkits.NVCC])[:2]
    faults = {
        part: fault
        for part in (toolkits.NVVM, toolkits.CRT, toolkits.RUNTIME)
        if part in locked and (fault := _fault(part, parse(locked[part])[:2], release))
    }
    if not faults:
        yield Verdict("pass", None, f"No locked part of the CUDA toolkit conflicts with nvcc {locked[toolkits.NVCC]}.")
        return
    # cuTile's compiler needs the ptxas and the NVVM of its own release, and reads no header.
    if _TILE_COMPILER in locked and faults.keys() == {toolkits.RUNTIME}:
        message = f"nvcc's parts suit {case.named([_TILE_COMPILER])}. They are no toolkit for other compiles."
        yield Verdict("pass", None, message)
        return
    message = f"nvcc {locked[toolkits.NVCC]} does not match {case.named(faults)}, so {next(iter(faults.values()))}."
    remedy = (
        f"Align nvcc with its headers: add {_toolkit_line(case)} to the dependencies, in place of any "
        "other pin on those parts, and run `uv lock`."
    )
    if _TILE_COMPILER in locked:
        remedy = f"Pin nvcc, NVVM and crt to the release of {case.named([_TILE_COMPILER])}, and run `uv lock`."
    evidence = {"parts": {part: locked[part] for part in toolkits.PARTS if part in locked}}
    parents = case.required_by(toolkits.NVCC)
    if case.is_direct(toolkits.NVCC) or ("cuda-toolkit" in parents and case.is_direct("cuda-toolkit")):
        yield Verdict("fail", None, message, remedy, evidence)
    else:
        # Some packages bring nvcc only for its ptxas, or for kernels that the project never uses.
        message += f" It comes with {listed(parents)}, and matters to whatever compiles CUDA code at run time."
        yield Verdict("warn", None, message, remedy, evidence)


def _use(case: Case, package: Package) -> NvccUse:
    return case.resolved.nvcc_uses.get(package.name, NvccUse())


def _has_toolkit(case: Case, package: Package) -> bool:
    """Return whether the stage that builds the package gets a whole toolkit from the lock."""
    use = _use(case, package)
    packages = (*use.shared_group, *case.venv.packages) if use.build_group is None else use.build_group
    visible = replace(case.venv, packages=packages)
    return case.config.toolkit != "base" and toolkits.folder(visible) is not None


def _remedy(case: Case, packages: list[Package]) -> str:
    if cuda_majors.major_of(case.venv, "torch") == 12:
        return "Set `base` to an image that has a CUDA 12 toolkit, or use a torch for CUDA 13, whose nvcc is a wheel."
    if _TILE_COMPILER in case.venv.versions and not toolkits.folder(case.venv):
        return f"Set `base` to an image that has nvcc, since {case.named([_TILE_COMPILER])} fixes the locked one."
    groups = [f"the group build-{each.name}" for each in packages if _use(case, each).build_group is not None]
    places = groups if groups and len(groups) == len(packages) else ["the dependencies", *groups]
    if case.resolved.records:
        return f"Add {_toolkit_line(case)} to the requirements, or set `base` to an image that has nvcc."
    return f"Add {_toolkit_line(case)} to {listed(places)} and run `uv lock`, or set `base` to an image that has nvcc."


def nvcc(case: Case) -> Iterator[Verdict]:
    by_need: dict[NvccNeed, list[Package]] = {}
    for package in case.venv.packages:
        need = _use(case, package).need
        if package.wheels or not package.installable or need == "none" or _has_toolkit(case, package):
            continue
        # An image without the project's files has no editable packages.
        if package.editable and (need == "unknown" or case.config.source is False):
            continue
        by_need.setdefault(need, []).append(package)

    for need, packages in by_need.items():
        names = [package.name for package in packages]
        named, remedy, evidence = case.named(names), _remedy(case, packages), {"packages": names}
        lack = "Neither the lock nor the base image has a whole CUDA toolkit of one release"
        if need == "unknown":
            message = f"The lock does not say whether nvcc is needed to build {named}, and has no whole CUDA toolkit."
            yield Verdict("skip", None, message, f"Only if its build asks for nvcc: {remedy}", evidence)
        elif base_image.compiles_may_have_cuda(case.config):
            message = f"Building {named} compiles CUDA sources, so it must find nvcc in the base image."
            yield Verdict("skip", None, message, remedy, evidence)
        elif need == "required":
            yield Verdict("fail", None, f"Building {named} needs nvcc. {lack}.", remedy, evidence)
        else:
            message = f"Building {named} uses nvcc under some condition. {lack}, so it will fail or omit its kernels."
            yield Verdict("warn", None, message, remedy, evidence)


def run_time_nvcc(case: Case) -> Iterator[Verdict]:
    locked = case.venv.versions
    for name, spared_by in known_releases.RUN_NVCC.items():
        if name not in locked or locked.keys() & spared_by:
            continue
        uses, evidence = f"{case.named([name])} compiles its kernels with nvcc when they are used", {"package": name}
        if case.toolkit:
            yield Verdict("pass", None, f"{uses}, and the lock has a whole CUDA toolkit.", None, evidence)
            continue
        remedy, config = _remedy(case, []), case.config
        if base_image.may_have_cuda(config) or config.setup or config.steps.final or "CUDA_HOME" in config.env:
            yield Verdict("skip", None, f"{uses}, so the base image or a step must provide nvcc.", remedy, evidence)
            continue
        message = f"{uses}. Neither the lock nor the base image has a whole CUDA toolkit of one release."
        first, end = known_releases.DEEPSPEED_IMPORT_NEEDS_NVCC
        asks = name == "deepspeed" and first <= parse(locked[name]) < end
        if asks and case.is_direct(name) and "DS_IGNORE_CUDA_DETECTION" not in config.env:
            message += " On a GPU, even `import deepspeed` raises MissingCUDAException."
            yield Verdict("fail", None, message, remedy, evidence)
        else:
            yield Verdict("warn", None, message, remedy, evidence)
