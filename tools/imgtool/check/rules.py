"""The rules of `imgtool check`. Each reads one venv's locked packages, and yields its verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from imgprobe import drivers
from imgprobe.assembler import releases, rule
from imgprobe.assembler.rule import Mode
from imgprobe.findings import Status
from imgprobe.gpus import Gpu
from imgprobe.versions import Version, parse, show
from imgtool.check import known
from imgtool.plan import pins, toolkits
from imgtool.plan.model import Venv
from imgtool.plan.platforms import ARM64
from imgtool.plan.target import Target


@dataclass(frozen=True)
class Case:
    venv: Venv
    target: Target
    gpus: Sequence[Gpu]
    toolkit: Venv | None
    """None if the base image provides it, or nothing does."""
    mode: Mode
    driver: Version | None


@dataclass(frozen=True)
class Verdict:
    status: Status
    gpu: Gpu | None
    message: str
    remedy: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


def _from_base(case: Case, what: str) -> Iterator[Verdict]:
    if case.venv.system_site_packages:
        message = f"The lock gives this venv no {what}. If the base image has one, only the build can judge it."
        yield from (Verdict("skip", gpu, message) for gpu in case.gpus)


def triton(case: Case) -> Iterator[Verdict]:
    version = case.venv.triton
    if not version:
        yield from _from_base(case, "Triton")
    elif not releases.lookup(version):
        yield Verdict("warn", None, f"Triton {version} is not in imgtool's table.", "The build will measure it.")
    else:
        for gpu in case.gpus:
            remedy = releases.upgrade_needed(version, gpu)
            verb = "cannot serve {}: it aborts on" if remedy else "serves {}: it compiles"
            message = f"Triton {version} {verb.format(gpu.arch)} tensor-core code for {gpu.sm}."
            yield Verdict("fail" if remedy else "pass", gpu, message, remedy, {"triton_version": version})


def assembler(case: Case) -> Iterator[Verdict]:
    version = case.venv.triton or ""
    if not (release := releases.lookup(version)):
        return
    for gpu in case.gpus:
        name = release.slot(gpu)
        came_with = f"Triton {version} comes with {name} {show(release.bundled[name])}"
        if case.mode == "toolkit" and not case.toolkit:
            yield Verdict("skip", gpu, f"{came_with}, and is to use the base image's, which only the build can judge.")
            continue
        choice = pins.predict(case.venv, release, name, case.gpus, case.toolkit, case.mode)
        evidence = {"bundled_version": show(release.bundled[name]), "ptxas_version": choice and show(choice.version)}
        remedy = 'Use ptxas = "auto", which brings the 12.9 assembler where none other suits.'
        if not choice:
            toolkit = toolkits.assemblers(case.venv, case.toolkit)[0].version
            why = "does not know every target" if release.accepts(toolkit) else "is one that it refuses"
            yield Verdict("fail", gpu, f"{came_with}, and the toolkit's {show(toolkit)} {why}.", remedy, evidence)
        elif gpu not in choice.knows:
            yield Verdict("fail", gpu, f"{came_with}, which does not know {gpu.sm}.", remedy, evidence)
        elif choice.version < release.bundled[name]:
            yield Verdict("warn", gpu, f"{came_with}, so {show(choice.version)} is a downgrade.", remedy, evidence)
        else:
            yield Verdict("pass", gpu, f"{came_with}, and can have {show(choice.version)}.", None, evidence)


def nvrtc(case: Case) -> Iterator[Verdict]:
    held = case.venv.versions
    name = "nvidia-cuda-nvrtc" + "-cu12" * (rule.cuda_major(held) == 12 or "nvidia-cuda-nvrtc" not in held)
    if name not in held:
        yield from _from_base(case, "NVRTC")
        return
    for gpu in case.gpus:
        evidence = {"nvrtc_version": held[name]}
        if parse(held[name]) >= gpu.first_cuda:
            yield Verdict("pass", gpu, f"NVRTC {held[name]} knows {gpu.sm}.", None, evidence)
            continue
        first, torch = show(gpu.first_cuda), known.FIRST_TORCH_WITH_NVRTC.get(gpu.capability)
        remedy = f"Lock {name} {first} or later."
        if torch and "torch" in held:
            remedy = (
                f"Use torch {show(torch)} or later from PyPI, or a +cu{first.replace('.', '')} build from its index."
            )
        message = f"NVRTC {held[name]} does not know {gpu.sm}, so torch's and TE's run-time kernels cannot compile."
        yield Verdict("fail", gpu, message, remedy, evidence)


def arch_list(case: Case) -> Iterator[Verdict]:
    torch = case.venv.versions.get("torch")
    nvcc = case.toolkit.versions[toolkits.NVCC] if case.toolkit else None
    for gpu in case.gpus if torch or nvcc else ():
        first = known.FIRST_TORCH_TO_ACCEPT.get(gpu.capability, ())
        if torch and parse(torch) < first:
            message = f"torch {torch} refuses {gpu.arch} in TORCH_CUDA_ARCH_LIST."
            yield Verdict("fail", gpu, message, f"Use torch {show(first)} or later.")
        elif nvcc and parse(nvcc) < gpu.first_cuda:
            yield Verdict("fail", gpu, f"nvcc {nvcc} refuses {gpu.sm}.", f"Use CUDA {show(gpu.first_cuda)} or later.")
        else:
            tools = [f"{name} {version}" for name, version in (("torch", torch), ("nvcc", nvcc)) if version]
            yield Verdict("pass", gpu, f"{gpu.arch} is accepted by {' and '.join(tools)}.")


def nvcc(case: Case) -> Iterator[Verdict]:
    built = [each.name for each in case.venv.packages if not each.wheels and not each.editable and each.installable]
    if built and not (case.toolkit and toolkits.folder(case.venv)):
        message = "Some packages are built from source. Any that needs nvcc must find it in the base image."
        yield Verdict(
            "skip", None, message, f"Use a base that has a toolkit, or add {toolkits.REQUIREMENT}.", {"packages": built}
        )


def torch(case: Case) -> Iterator[Verdict]:
    version = case.venv.versions.get("torch")
    if not version:
        return
    build = version.partition("+")[2]
    own = case.venv.with_requirements(["torch"])
    # PyPI's builds carry no tag, and bring NVIDIA's libraries where they have CUDA. Others may use the system's.
    from_source = not any(each.name == "torch" and each.wheels and each.index for each in own)
    if build.startswith(("cpu", "rocm", "xpu")) or not (build or from_source or any("nvidia-" in p.name for p in own)):
        remedy = "Use a CUDA build of torch."
        if case.target.platform == ARM64:
            remedy = f"Use torch {show(known.FIRST_TORCH_WITH_CUDA_ON_ARM)} or later, or a +cu build from its index."
        yield Verdict("fail", None, f"torch {version} has no CUDA on {case.target.platform.docker}.", remedy)
    elif parse(version)[:2] > known.NEWEST_TORCH:
        yield Verdict("warn", None, f"torch {version} is newer than imgtool's table.", "The build will measure it.")
    elif from_source and not build:
        yield Verdict("skip", None, f"Whether this torch {version} has CUDA cannot be read from the lock.")
    else:
        yield Verdict("pass", None, f"torch {version} is not a CPU build.")


def duplicates(case: Case) -> Iterator[Verdict]:
    both = [name for name in known.SAME_PATH if {f"{name}-cu12", f"{name}-cu13"} <= case.venv.versions.keys()]
    for name in both:
        stray = f"{name}-cu{13 if rule.cuda_major(case.venv.versions) == 12 else 12}"
        parents = ", ".join(sorted(parent for parent, held in case.venv.requires.items() if stray in held))
        yield Verdict(
            "fail",
            None,
            f"{name}-cu12 and {name}-cu13 write the same files, so one silently replaces the other.",
            f"Drop {stray}, which {parents or 'the project'} brings in: add \"{stray}; sys_platform == 'never'\" "
            "to override-dependencies, and run `uv lock`.",
        )
    if not both:
        yield Verdict("pass", None, "No library is locked for two CUDA majors on one path.")


def driver(case: Case) -> Iterator[Verdict]:
    major = rule.cuda_major(case.venv.versions)
    if not case.driver:
        return
    if major is None:
        yield from _from_base(case, "CUDA runtime")
    else:
        for gpu in case.gpus:
            status, message, remedy = drivers.judge(major, gpu, case.driver)
            yield Verdict(status, gpu, message, remedy)


def wheels(case: Case) -> Iterator[Verdict]:
    where = f"Python {case.target.python} on {case.target.platform.docker}"
    remedy = "Lock a release that has one, choose another `python`, or give the requirement a platform marker."
    lacking = [
        each for each in case.venv.packages if not each.wheels and (each.has_other_wheels or not each.installable)
    ]
    for package in lacking:
        message = f"{package.name} {package.version} has no wheel for {where}"
        if package.installable:
            yield Verdict(
                "warn", None, f"{message}, so it will be built from source.", remedy, {"package": package.name}
            )
        else:
            yield Verdict("fail", None, f"{message}, and no source.", remedy, {"package": package.name})
    if not lacking:
        yield Verdict("pass", None, f"All {len(case.venv.packages)} packages can be installed for {where}.")


def pairs(case: Case) -> Iterator[Verdict]:
    held = case.venv.versions
    bad = [p for p in known.BAD_PAIRS if all(parse(held.get(n, ""))[: len(v)] == v for n, v in (p.first, p.second))]
    for pair in bad:
        first, second = (f"{name} {held[name]}" for name, _ in (pair.first, pair.second))
        yield Verdict("fail", None, f"{second} does not build with {first}: {pair.reason}.", pair.remedy)
    if not bad:
        yield Verdict("pass", None, "No pair of packages is known to be bad.")


RULES = (triton, assembler, nvrtc, arch_list, nvcc, torch, duplicates, driver, wheels, pairs)
