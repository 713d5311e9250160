"""Rules about which major releases of CUDA the locked packages need, and which the lock supplies."""

import re
from collections.abc import Iterable, Iterator

from imgprobe import drivers
from imgprobe.cuda_libraries import cuda_major
from imgprobe.findings import Status
from imgprobe.versions import parse
from imgtool.check import base_image, known_releases
from imgtool.check.case import Case, Verdict, listed
from imgtool.plan import PlannedVenv

# These match cupy-cuda12x, jax-cuda13-plugin, cudf-cu12 and spconv-cu126, and the versions 1.0+cu128 and 1.0+pt28cu126.
_IN_NAME = re.compile(r"-cu(?:da)?(1[1-9])[0-9x]?(?=-|$)")
_IN_VERSION = re.compile(r"\+.*?cu(?:da)?\.?(1[1-9])")
_RUNTIME_LIBRARIES = ("nvidia-cuda-runtime", "nvidia-cuda-nvrtc", "nvidia-cublas")


def _tagged_major(name: str, version: str) -> int | None:
    match = _IN_NAME.search(name) or _IN_VERSION.search(version)
    return int(match[1]) if match else None


def _supplied_by(venv: PlannedVenv, names: Iterable[str]) -> set[int]:
    """Return the major versions of CUDA's own libraries among these packages."""
    majors: set[int] = set()
    for name in venv.versions.keys() & names:
        if name in _RUNTIME_LIBRARIES or name == "cuda-toolkit":
            majors.update(parse(venv.versions[name])[:1])
        elif (match := _IN_NAME.search(name)) and name[: match.start()] in _RUNTIME_LIBRARIES:
            majors.add(int(match[1]))
    return majors


def _supplied(venv: PlannedVenv) -> set[int]:
    majors = _supplied_by(venv, venv.versions.keys() - {"cuda-toolkit"})
    # Some of torch's tagged builds contain CUDA's libraries instead of requiring them.
    if major := _tagged_major("torch", venv.versions.get("torch", "")):
        majors.add(major)
    return majors


def major_of(venv: PlannedVenv, name: str) -> int | None:
    """Return the CUDA that a package is built for, judging by its name, its version or its dependencies."""
    if name not in venv.versions:
        return None
    required = _supplied_by(venv, venv.requires.get(name, ()))
    if tagged := _tagged_major(name, venv.versions[name]):
        return tagged
    return required.pop() if len(required) == 1 else None


def _users(case: Case) -> dict[int, list[str]]:
    """Return the packages that need each major. A package that is locked for both picks one when it runs."""
    venv = case.venv
    stems = [_IN_NAME.sub("", name) for name in venv.versions if _IN_NAME.search(name)]
    users: dict[int, list[str]] = {}
    for name in venv.versions:
        # NVIDIA's libraries contain the CUDA runtime, or require the parts of CUDA that they use.
        is_library = name.startswith("nvidia-") or name == "cuda-toolkit"
        is_alternative = bool(_IN_NAME.search(name)) and stems.count(_IN_NAME.sub("", name)) > 1
        if is_library or is_alternative or name in case.resolved.local_packages:
            continue
        if major := major_of(venv, name):
            users.setdefault(major, []).append(name)
    return users


def _is_chosen(case: Case, name: str) -> bool:
    """Return whether the project chose this build, by name or through an extra such as jax[cuda12]."""
    parents = [parent for parent in case.required_by(name) if name.startswith(f"{parent}-")]
    return case.is_direct(name) or any(_is_chosen(case, parent) for parent in parents)


def cuda(case: Case) -> Iterator[Verdict]:
    # The image puts every venv's CUDA libraries on the loader's path.
    supplied = set[int]().union(*map(_supplied, case.resolved.venvs))
    lacking: dict[int, list[str]] = {}
    for major, names in _users(case).items():
        # A package with no tag has got every part of CUDA that it asked for.
        tagged = [name for name in names if _tagged_major(name, case.venv.versions[name])]
        if tagged and major not in supplied:
            lacking[major] = tagged
    for major, names in sorted(lacking.items()):
        evidence = {"packages": names, "cuda": major}
        has = f"only CUDA {listed([str(each) for each in sorted(supplied)])}" if supplied else "no CUDA libraries"
        message = f"CUDA {major} is needed by {case.named(names)}, but the lock has {has}."
        remedy = f'Add "cuda-toolkit[cudart,nvrtc,cublas]=={major}.*" to the dependencies, or use a base that has it.'
        if supplied:
            builds = [_for_major(case, name, max(supplied)) for name in names]
            remedy = f"Use {listed(builds)} instead, or add the CUDA {major} libraries as dependencies."
        if base_image.may_have_cuda(case.config) or case.config.setup:
            message += " If the image gets it elsewhere, `imgtool build` will check it."
            yield Verdict("skip", None, message, remedy, evidence)
        elif any(_is_chosen(case, name) or "+" in case.venv.versions[name] for name in names):
            yield Verdict("fail", None, f"{message} The base image has no CUDA.", remedy, evidence)
        else:
            parents = sorted({parent for name in names for parent in case.required_by(name)} - set(names))
            message += f" This matters if you use the part of {listed(parents)} that loads it."
            yield Verdict("warn", None, message, remedy, evidence)
    if not lacking:
        yield Verdict("pass", None, "No package is marked as built for a CUDA major that the lock lacks.")


def _for_major(case: Case, name: str, major: int) -> str:
    match = _IN_NAME.search(name)
    # A name such as spconv-cu126 includes a minor release, which the other major's name will not share.
    if match and not match[0].removesuffix(match[1])[-1].isdigit():
        return f"{name[: match.start(1)]}{major}{name[match.end(1) :]}"
    return f"a CUDA {major} build of {name}"


def _main_major(venv: PlannedVenv) -> int | None:
    return major_of(venv, "torch") or cuda_major(venv.versions)


def duplicates(case: Case) -> Iterator[Verdict]:
    verdicts = [*_locked_twice(case), *_removed_but_needed(case)]
    yield from verdicts or [Verdict("pass", None, "No library is locked for two CUDA majors on one path.")]


def _locked_twice(case: Case) -> Iterator[Verdict]:
    users = _users(case)
    for name in known_releases.SAME_PATH:
        if not {f"{name}-cu12", f"{name}-cu13"} <= case.venv.versions.keys():
            continue
        message = f"{name}-cu12 and {name}-cu13 write the same files, so one silently replaces the other."
        if 12 in users and 13 in users:
            yield Verdict("fail", None, message, _use_one_major(case))
            continue
        kept = next((major for major in (12, 13) if major in users), _main_major(case.venv))
        stray = f"{name}-cu{13 if kept == 12 else 12}"
        parents = listed(case.required_by(stray)) or "the project"
        remedy = (
            f"Drop {stray}, which {parents} brings in: add \"{stray}; sys_platform == 'never'\" "
            "to override-dependencies, and run `uv lock`."
        )
        yield Verdict("fail", None, message, remedy)


def _removed_but_needed(case: Case) -> Iterator[Verdict]:
    """An override that removes one major's copy of a library leaves that major's packages with the other's."""
    users = _users(case)
    removed = case.resolved.overridden - case.venv.versions.keys()
    for major, other in ((12, 13), (13, 12)):
        replaced = [
            f"{name}-cu{major}"
            for name in known_releases.SAME_PATH
            if f"{name}-cu{major}" in removed and f"{name}-cu{other}" in case.venv.versions
        ]
        if not replaced or major not in users.keys() & _supplied(case.venv):
            continue
        # NCCL contains its own CUDA runtime, and the lock does not say whether these packages use it.
        status: Status = "warn" if replaced == [f"nvidia-nccl-cu{major}"] else "fail"
        message = (
            f"An override removes {listed(replaced)}, so the CUDA {other} build would be loaded by "
            f"{case.named(users[major])}, built for CUDA {major}."
        )
        remedy = f"Remove that override. {_use_one_major(case) if other in users else ''}".strip()
        yield Verdict(status, None, message, remedy, {"packages": users[major], "removed": replaced})


def _use_one_major(case: Case) -> str:
    users = _users(case)
    return (
        f"CUDA 12 is needed by {case.named(users[12])}, and CUDA 13 by {case.named(users[13])}. Use builds for one "
        "CUDA major throughout, or put them in separate venvs, as extras that conflict."
    )


def driver(case: Case) -> Iterator[Verdict]:
    if not case.driver:
        return
    majors = _users(case).keys() & _supplied(case.venv)
    major = max(majors, default=_main_major(case.venv))
    if case.base_cuda:
        major = max(major or 0, parse(case.base_cuda)[0])
    for gpu in case.gpus:
        if major is not None:
            status, message, remedy = drivers.judge(major, gpu, case.driver)
            yield Verdict(status, gpu, message, remedy)
        elif case.venv.system_site_packages:
            message = (
                "The lock gives this venv no CUDA runtime. If the base image has one, `imgtool build` will check it."
            )
            yield Verdict("skip", gpu, message)
