"""The list of `imgtool check`'s rules, and the short ones. Each yields verdicts on one venv's locked packages."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet

from imgprobe import arch
from imgprobe.assembler import releases
from imgprobe.cuda_libraries import cuda_major
from imgprobe.findings import Status
from imgprobe.gpus import Gpu, first_torch_with_nvrtc
from imgprobe.versions import Version, parse, show
from imgtool.check import base_image, compilers, cuda_majors, known_releases
from imgtool.check.case import Case, Verdict
from imgtool.config.advisory_file import Advisory
from imgtool.config.platforms import ARM64
from imgtool.locks import Package
from imgtool.plan import toolkits

# This matches the versions 2.8.3+cu12torch2.8cxx11abitrue, 0.4+torch290cu128 and 2.1.2+pt210cu128.
_IN_VERSION = re.compile(r"\+.*?(?:torch|pt)\.?(?:([12])\.([0-9]+)|([12])([0-9]+))")

# This advisory is reported as check.pairs, the id that existing waivers and baselines know it by.
_PAIR = "te-2.21-torch-2.16"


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
    declared = case.resolved.resolutions[case.venv.path].torch_requirements.get((package.name, package.version))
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


def _from_base(case: Case, what: str) -> Iterator[Verdict]:
    if case.venv.system_site_packages:
        message = f"The lock gives this venv no {what}. If the base image has one, `imgtool build` will check it."
        yield from (Verdict("skip", gpu, message) for gpu in case.gpus)


def triton(case: Case) -> Iterator[Verdict]:
    version = case.with_base.venv.triton
    if not version:
        yield from _from_base(case, "Triton")
    elif not releases.lookup(version):
        yield Verdict(
            "warn",
            None,
            f"Triton {version} is not in imgtool's table.",
            "Run `imgtool build`, which tests it in the image.",
        )
    else:
        for gpu in case.gpus:
            remedy = releases.upgrade_needed(version, gpu)
            if remedy:
                message = f"Triton {version} does not support {gpu.arch}: it aborts on tensor-core code for {gpu.sm}."
            else:
                message = f"Triton {version} supports {gpu.arch}: it compiles tensor-core code for {gpu.sm}."
            yield Verdict("fail" if remedy else "pass", gpu, message, remedy, {"triton_version": version})


def assembler(case: Case) -> Iterator[Verdict]:
    version = case.venv.triton or ""
    if not (release := releases.lookup(version)):
        return
    for gpu in case.gpus:
        name = release.slot(gpu)
        came_with = f"Triton {version} comes with {name} {show(release.bundled[name])}"
        if case.config.ptxas == "toolkit" and not case.toolkit:
            yield Verdict(
                "skip", gpu, f"{came_with}, and is to use the base image's, which `imgtool build` will check."
            )
            continue
        choice = toolkits.predict(case.venv, release, name, case.gpus, case.toolkit, case.config.ptxas)
        evidence = {"bundled_version": show(release.bundled[name]), "ptxas_version": choice and show(choice.version)}
        remedy = 'Use ptxas = "auto", which installs ptxas 12.9 if no other ptxas works.'
        if not choice:
            toolkit = toolkits.assemblers(case.venv, case.toolkit)[0].version
            why = (
                "does not support every target"
                if release.accepts(toolkit)
                else "is a version that this Triton does not accept"
            )
            yield Verdict("fail", gpu, f"{came_with}, and the toolkit's ptxas {show(toolkit)} {why}.", remedy, evidence)
        elif gpu not in choice.knows:
            yield Verdict("fail", gpu, f"{came_with}, which does not know {gpu.sm}.", remedy, evidence)
        elif choice.version < release.bundled[name]:
            yield Verdict("warn", gpu, f"{came_with}, so {show(choice.version)} is a downgrade.", remedy, evidence)
        else:
            yield Verdict("pass", gpu, f"{came_with}, and will use ptxas {show(choice.version)}.", None, evidence)


def nvrtc(case: Case) -> Iterator[Verdict]:
    locked = case.venv.versions
    name = "nvidia-cuda-nvrtc"
    if name not in locked or (cuda_majors.major_of(case.venv, "torch") or cuda_major(locked)) == 12:
        name = "nvidia-cuda-nvrtc-cu12"
    if name not in locked:
        yield from _nvrtc_of_base(case, case.base_cuda) if case.base_cuda else _from_base(case, "NVRTC")
        return
    for gpu in case.gpus:
        evidence = {"nvrtc_version": locked[name]}
        if parse(locked[name]) >= gpu.first_cuda:
            yield Verdict("pass", gpu, f"NVRTC {locked[name]} knows {gpu.sm}.", None, evidence)
            continue
        message = (
            f"NVRTC {locked[name]} does not know {gpu.sm}, so the kernels that torch and Transformer Engine "
            "compile at run time will fail."
        )
        yield Verdict("fail", gpu, message, _newer_nvrtc(case, name, gpu), evidence)


def _nvrtc_of_base(case: Case, cuda: str) -> Iterator[Verdict]:
    in_base = case.resolved.base.versions if case.resolved.base else {}
    version = in_base.get("nvidia-cuda-nvrtc" + ("-cu12" if parse(cuda) < (13,) else ""), cuda)
    for gpu in case.gpus:
        has, evidence = f"The base image's torch {case.base_torch} has CUDA {version}", {"nvrtc_version": version}
        if parse(version) >= gpu.first_cuda:
            yield Verdict("pass", gpu, f"{has}, which knows {gpu.sm}.", None, evidence)
        else:
            message = f"{has}, which does not know {gpu.sm}, so the kernels that it compiles at run time will fail."
            remedy = f"Use a base whose torch is built for CUDA {show(gpu.first_cuda)} or later."
            yield Verdict("fail", gpu, message, remedy, evidence)


def _newer_nvrtc(case: Case, name: str, gpu: Gpu) -> str:
    """torch pins NVRTC, so the remedy is another release of torch, or the same one from another index."""
    first_torch = first_torch_with_nvrtc(gpu)
    torch = next((package for package in case.venv.packages if package.name == "torch"), None)
    if not torch:
        return f"Lock {name} {show(gpu.first_cuda)} or later."
    oldest_build = "cu" + show(gpu.first_cuda).replace(".", "")
    if not first_torch:
        return f"Use a +{oldest_build} or later build of torch from PyTorch's index. Those on PyPI bring an older one."
    if parse(torch.version) < first_torch:
        return f"Use torch {show(first_torch)} or later from PyPI, or a +{oldest_build} build from PyTorch's index."
    release, _, build = torch.version.partition("+")
    index = "PyTorch's cu130 index"
    if build and torch.index and f"/{build}" in torch.index:
        index += f" ({torch.index.replace(f'/{build}', '/cu130')})"
    remedy = f"Take torch {release} from {index} or from PyPI, which both bring CUDA 13."
    if gpu.first_cuda < (13,):
        remedy += f" To stay on CUDA 12, use the {oldest_build} index if it has this release."
    return remedy


def arch_list(case: Case) -> Iterator[Verdict]:
    torch = case.torch_release
    nvcc = case.toolkit.versions[toolkits.NVCC] if case.toolkit else None
    if not torch and not nvcc:
        return
    for gpu in case.gpus:
        if torch and parse(torch) < gpu.first_torch:
            message = f"torch {torch} does not accept {gpu.arch} in TORCH_CUDA_ARCH_LIST."
            which = "a base that has torch" if case.base_torch else "torch"
            yield Verdict("fail", gpu, message, f"Use {which} {show(gpu.first_torch)} or later.")
        elif nvcc and parse(nvcc) < gpu.first_cuda:
            yield Verdict(
                "fail", gpu, f"nvcc {nvcc} does not support {gpu.sm}.", f"Use CUDA {show(gpu.first_cuda)} or later."
            )
        else:
            tools = [f"{name} {version}" for name, version in (("torch", torch), ("nvcc", nvcc)) if version]
            yield Verdict("pass", gpu, f"{gpu.arch} is accepted by {' and '.join(tools)}.")


def torch(case: Case) -> Iterator[Verdict]:
    version = case.venv.versions.get("torch")
    if case.base_cuda == "":
        # A project that has a framework of its own may never import the base's torch.
        status: Status = "warn" if case.venv.versions.keys() & {"jax", "tensorflow"} else "fail"
        message = f"The base image's torch {case.base_torch} has no CUDA."
        yield Verdict(status, None, message, "Use a base that has a CUDA build of torch, or lock your own torch.")
    if not version:
        return
    build = version.partition("+")[2]
    own = case.venv.with_requirements(["torch"])
    # PyPI's builds carry no tag, and bring NVIDIA's libraries where they have CUDA. Others may use the system's.
    from_source = not any(each.name == "torch" and each.wheels and each.index for each in own)
    if build.startswith(("cpu", "rocm", "xpu")) or not (build or from_source or any("nvidia-" in p.name for p in own)):
        remedy = "Use a CUDA build of torch."
        if case.resolved.target.platform == ARM64:
            first = show(known_releases.FIRST_TORCH_WITH_CUDA_ON_ARM)
            remedy = f"Use torch {first} or later, or a +cu build from its index."
        yield Verdict("fail", None, f"torch {version} has no CUDA on {case.resolved.target.platform.docker}.", remedy)
    elif parse(version)[:2] > known_releases.NEWEST_TORCH:
        yield Verdict(
            "warn",
            None,
            f"torch {version} is newer than imgtool's table.",
            "Run `imgtool build`, which tests it in the image.",
        )
    elif from_source and not build:
        yield Verdict("skip", None, f"Whether this torch {version} has CUDA cannot be read from the lock.")
    else:
        yield Verdict("pass", None, f"torch {version} is not a CPU build.")


def wheels(case: Case) -> Iterator[Verdict]:
    where = f"Python {case.resolved.target.python} on {case.resolved.target.platform.docker}"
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


def meta_package(case: Case) -> Iterator[Verdict]:
    for package in case.venv.packages:
        providers = known_releases.META_PACKAGES.get(package.name)
        if not providers or not package.is_pure_python or case.venv.versions.keys() & providers:
            continue
        named = case.named([package.name])
        message = f"{named} is an empty meta package without an extra, and raises an error when it is imported."
        extras = "jax" if "jax" in case.venv.versions and "torch" not in case.venv.versions else "pytorch"
        if major := cuda_majors.major_of(case.venv, "torch"):
            extras += f",core-cu{major}"
        remedy = f'Depend on "{package.name}[{extras}]=={package.version}", and run `uv lock`.'
        if case.venv.system_site_packages and base_image.may_have_cuda(case.config):
            yield Verdict(
                "skip", None, f"{named} is an empty meta package, unless the base image has its parts.", remedy
            )
        else:
            yield Verdict("fail", None, message, remedy, {"package": package.name})


RULES = (
    triton,
    assembler,
    nvrtc,
    arch_list,
    compilers.toolkit,
    compilers.nvcc,
    compilers.run_time_nvcc,
    torch,
    torch_build,
    cuda_majors.cuda,
    cuda_majors.duplicates,
    cuda_majors.driver,
    wheels,
    meta_package,
    pairs,
    advisory,
)
