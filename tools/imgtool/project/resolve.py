"""Reads a project's lock into venvs, for one Python on one platform."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imgprobe import versions
from imgprobe.errors import BadInput
from imgtool.check import base_image
from imgtool.config import advisory_file, limits
from imgtool.config.platforms import Platform
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import VenvConfig
from imgtool.locks import Target, name_in, pylock_file
from imgtool.locks.unlocked import WrongPython
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import BaseContents, Resolved
from imgtool.project import Project, cuda_sources, python_version

DEFAULT_VENV = "/opt/venv"
# This is ("extra", NAME) or ("group", NAME).
_Choice = tuple[str, str]
_OTHER_HARDWARE = re.compile(r"(.*-)?(cpu|tpu|rocm|amd|hip|xpu|npu|hpu|mps|metal|mac|macos|neuron|ascend)[\d.]*(-.*)?")
_CUDA = re.compile(r"(.*-)?(?:cu|cuda|gpu|nvidia)-?(?:(1\d)[.-]?(\d?))?(-.*)?")


def venv_configs(project: Project) -> dict[str, VenvConfig]:
    configs = project.config.venvs or default_venvs(project.pyproject, project.lock.conflicts)
    limits.require(limits.VENVS, len(configs), "The lock's conflicts")
    return configs


def resolve(project: Project, platform: Platform) -> Resolved:
    lock, target, configs = project.lock, target_of(project, platform), venv_configs(project)
    # uv takes a tenth of a second for each, and NeMo RL has a dozen.
    with ThreadPoolExecutor() as pool:
        resolutions = list(pool.map(lambda name: lock.venv(name, configs[name], target), configs))

    venvs: list[PlannedVenv] = []
    records = {}
    for (written, config), found in zip(configs.items(), resolutions, strict=True):
        name, path = canonicalize_name(written), config.path or (f"/opt/venvs/{written}" if venvs else DEFAULT_VENV)
        _require_apart(name, PurePosixPath(path), venvs)
        if not lock.sha256:
            limits.require(limits.PACKAGES, len(found.packages), found.origin)
            records[f"pylock.{name}.toml"] = pylock_file.dumps({target: found}, project.folder.resolve())
        # A project that is built on a base with torch switches torch off in its lock.
        bare = not {"torch", "triton"} & {package.name for package in found.packages} or bool(found.from_base)
        shared = bare if config.system_site_packages is None else config.system_site_packages
        venvs.append(PlannedVenv(name, path, target.python, found.packages, found.requires, shared))
    by_path = {venv.path: found for venv, found in zip(venvs, resolutions, strict=True)}
    return Resolved(
        project.name,
        lock.sha256 or hashlib.sha256("".join(records.values()).encode()).hexdigest(),
        target,
        _request(project, target),
        tuple(venvs),
        by_path,
        local_packages=frozenset(lock.local_packages),
        overridden=lock.overridden,
        nvcc_uses=cuda_sources.find(project, venvs, target),
        advisories=advisory_file.load_advisories(project.folder, project.config.advisories),
        records=records,
        base=_base_contents(project, venvs, platform),
        base_torch=tuple(x for x in by_path if "torch" in by_path[x].from_base)
        or _without_torch(project, venvs, target),
    )


def _require_apart(name: str, path: PurePosixPath, others: list[PlannedVenv]) -> None:
    for other in others:
        if path.is_relative_to(other.path) or PurePosixPath(other.path).is_relative_to(path):
            cause = f"The venvs {other.name} and {name} overlap, at {path}."
            raise BadInput(cause, "Give each venv its own `path`, with neither inside the other.")
        if other.name == name:
            cause = f"Two venvs are named {name}, apart from case and punctuation."
            raise BadInput(cause, "Rename one of the [venvs.NAME] tables.")


def _without_torch(project: Project, venvs: list[PlannedVenv], target: Target) -> tuple[str, ...]:
    """Return the paths of the venvs that must get torch from the base image, because the project removes it."""
    settings, configs = project.pyproject.uv_settings, project.config.venvs.values()
    overrides = [x for x in settings.get("override-dependencies", ()) if isinstance(x, str) and name_in(x) == "torch"]
    is_off = overrides and not any(target.matches(each.partition(";")[2].strip()) for each in overrides)
    excluded = [*settings.get("exclude-dependencies", ()), *(name for x in configs for name in x.exclude_packages)]
    if not (is_off or "torch" in (name_in(str(x)) for x in excluded)) or any("torch" in x.versions for x in venvs):
        return ()
    if shared := [venv.path for venv in venvs if venv.system_site_packages]:
        return tuple(shared)
    return () if any(config.system_site_packages is False for config in configs) else (venvs[0].path,)


def _base_contents(project: Project, venvs: list[PlannedVenv], platform: Platform) -> BaseContents | None:
    if base_image.is_bare_system(project.config.base) or not any(map(base_image.may_lend_torch, venvs)):
        return None
    found = project.base.contents
    return found if found and found.machine == platform.name else None


def target_of(project: Project, platform: Platform) -> Target:
    allowed = SpecifierSet(project.lock.requires_python)
    supported = project.lock.supported_markers or [""]
    named = _named_pythons(project)
    targets = []
    for python in named or python_version.PREFERRED:
        releases = [python] if python.count(".") == 2 else [f"{python}.{patch}" for patch in range(100)]
        target = Target(versions.show(versions.parse(python)[:2]), platform)
        if any(release in allowed for release in releases) and any(map(target.matches, supported)):
            targets.append(target)
    if targets:
        return targets[0] if project.lock.sha256 else _with_most_wheels(project, targets)

    wanted = f"Python {' or '.join(named)}" if named else "any Python from 3.10 to 3.14"
    needed = f"Python {allowed}"
    if markers := " or ".join(filter(None, supported)):
        needed += f", where {markers}"
    subject = "lock" if project.lock.sha256 else "project"
    raise BadInput(
        f"The {subject} is not for {wanted} on {platform.docker}: it needs {needed}.",
        "Set `python` or --platform to match the lock, or widen requires-python or environments and run `uv lock`.",
    )


def _named_pythons(project: Project) -> tuple[str, ...]:
    if project.config.python:
        return (project.config.python,)
    if (
        not project.lock.sha256
        and any(map(project.base.for_venv, venv_configs(project).values()))
        and project.base.python
    ):
        return (project.base.python,)
    return () if project.config.stack else python_version.allowed(project.folder)


def _with_most_wheels(project: Project, targets: list[Target]) -> Target:
    """Requirements do not say which Python they were written for, but their wheels show it."""
    refusals, lacking = [], {}
    for target in targets:
        try:
            found = [project.lock.venv(name, config, target) for name, config in venv_configs(project).items()]
        except WrongPython as refusal:
            refusals.append(refusal)
            continue
        packages = [package for each in found for package in each.packages]
        lacking[target] = sum(not package.wheels and package.has_other_wheels for package in packages)
        if not lacking[target]:
            break
    if not lacking:
        raise refusals[0]
    return min(lacking, key=lambda target: lacking[target])


def _request(project: Project, target: Target) -> str:
    """Return the version request for the image's Python. Usually any patch release will do."""
    if project.config.python and project.config.python != target.python:
        return project.config.python
    allowed = SpecifierSet(project.lock.requires_python)
    if f"{target.python}.0" in allowed and target.full_version in allowed:
        return target.python
    return f"=={target.python}.*,{allowed}"


def default_venvs(project: Pyproject, locked_conflicts: Sequence[Sequence[Mapping[str, str]]]) -> dict[str, VenvConfig]:
    """Return the default venv, and one for each rival. Among kinds of hardware, only the newest CUDA stays."""
    own = [[x for x in items if x.get("package", project.name) == project.name] for items in locked_conflicts]
    conflicts = [{(kind, item[kind]) for item in items for kind in ("extra", "group") if kind in item} for items in own]
    choices = sorted({choice for conflict in conflicts for choice in conflict})
    unwanted = {each for each in choices if _OTHER_HARDWARE.fullmatch(each[1])}
    hardware: list[_Choice] = []
    for choice in sorted((each for each in choices if _cuda(each)), key=_cuda, reverse=True):
        rivals = {each for conflict in conflicts if choice in conflict for each in conflict} - {choice}
        if choice not in unwanted and all(_cuda(each) or each in unwanted for each in rivals):
            hardware.append(choice)
            unwanted |= rivals

    defaults = [("group", str(canonicalize_name(name))) for name in project.default_groups]
    found = {"default": _venv([*hardware, *defaults], defaults, conflicts)}
    for kind, name in (each for each in choices if each not in {*unwanted, *hardware, *defaults}):
        found[f"{name}-{kind}" if name in found else name] = _venv(
            [(kind, name), *hardware, *defaults], defaults, conflicts
        )
    return found


def _cuda(choice: _Choice) -> tuple[int, ...]:
    """Return the CUDA release in the name, (0, 0) if it only says CUDA, or nothing."""
    match = _CUDA.fullmatch(choice[1])
    return (int(match[2] or 0), int(match[3] or 0)) if match else ()


def _venv(wanted: Sequence[_Choice], defaults: Sequence[_Choice], conflicts: Sequence[set[_Choice]]) -> VenvConfig:
    """Take each of `wanted` that does not conflict with an earlier one."""
    taken: list[_Choice] = []
    for choice in wanted:
        if not any(choice in conflict and conflict & set(taken) for conflict in conflicts) and choice not in taken:
            taken.append(choice)
    groups = [each for each in taken if each[0] == "group"]
    return VenvConfig(
        extras=[name for kind, name in taken if kind == "extra"],
        groups=None if set(groups) == set(defaults) else [name for _, name in groups],
    )
