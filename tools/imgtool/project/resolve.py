"""Reads a project's lock into venvs, for one Python on one platform."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imgprobe import versions
from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool import uv
from imgtool.check import base_image
from imgtool.config import advisory_file, limits
from imgtool.config.platforms import Platform
from imgtool.config.schema import VenvConfig
from imgtool.locks import Target, pylock_file
from imgtool.locks.resolution import Resolution
from imgtool.locks.unlocked import UnlockedProject, WrongPython
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import BaseContents, Resolved
from imgtool.project import (
    Project,
    base_packages,
    cuda_sources,
    default_venvs,
    dependency_files,
    python_version,
    torch_requirements,
)

DEFAULT_VENV = "/opt/venv"
# The default base's Python comes first.
_PYTHONS = ("3.13", "3.12", "3.14", "3.11", "3.10")


def inferred_venvs(project: Project) -> dict[str, VenvConfig]:
    return default_venvs.venvs(project.pyproject, project.lock.data.get("conflicts", ()))


def venv_configs(project: Project) -> dict[str, VenvConfig]:
    configs = project.config.venvs or inferred_venvs(project)
    limits.require(limits.VENVS, len(configs), "The lock's conflicts")
    return configs


def resolutions(project: Project, target: Target) -> dict[str, Resolution]:
    """Return each venv of a project that has no uv.lock, and nothing for any other project."""
    if not isinstance(project.lock, UnlockedProject):
        return {}
    return {name: project.lock.venv(name, config, target) for name, config in venv_configs(project).items()}


def resolve(project: Project, platform: Platform) -> Resolved:
    target = target_of(project, platform)
    configs, unlocked = venv_configs(project), resolutions(project, target)
    # uv takes a tenth of a second for each, and NeMo RL has a dozen.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda item: _export(project, *item), configs.items()))

    venvs: list[PlannedVenv] = []
    records, of_base = {}, {}
    for name, config in configs.items():
        if found := unlocked.get(name):
            packages, requires = found.packages, found.requires
            limits.require(limits.PACKAGES, len(packages), found.origin)
            record = pylock_file.dumps(found.entries(project.lock.folder), [target], found.notes)
            records[f"pylock.{canonicalize_name(name)}.toml"] = record
        else:
            packages, requires = project.lock.select(config.uv_flags, target)
        path = config.path or (f"/opt/venvs/{name}" if venvs else DEFAULT_VENV)
        for other in venvs:
            if PurePosixPath(path).is_relative_to(other.path) or PurePosixPath(other.path).is_relative_to(path):
                raise BadInput(
                    f"The venvs {other.name} and {name} overlap, at {path}.",
                    "Give each venv its own `path`, with neither inside the other.",
                )
        # A project that is built on a base with torch switches torch off in its lock.
        bare = not {"torch", "triton"} & {package.name for package in packages} or bool(found and found.from_base)
        shared = bare if config.system_site_packages is None else config.system_site_packages
        venvs.append(
            PlannedVenv(_unique(canonicalize_name(name), venvs), path, target.python, packages, requires, shared)
        )
        if found and found.from_base:
            sources = config.requirements or dependency_files.default_sources(project.folder, project.config)
            of_base[path] = base_packages.required_of(found.from_base, project.folder, sources, config, target)
    return Resolved(
        project.name,
        hashlib.sha256("".join(records.values()).encode()).hexdigest() if records else project.lock.sha256,
        target,
        _request(project, target),
        tuple(venvs),
        local_packages=project.lock.local_packages,
        overridden=project.lock.overridden,
        torch_requirements=torch_requirements.find(project.lock, venvs, target),
        nvcc_uses=cuda_sources.find(project, venvs, target),
        advisories=advisory_file.load_advisories(project.folder, project.config.advisories),
        has_uv_lock=not unlocked,
        records=records,
        base=_base_contents(project, venvs, platform),
        base_requirements=of_base,
    )


def _base_contents(project: Project, venvs: list[PlannedVenv], platform: Platform) -> BaseContents | None:
    if base_image.is_bare_system(project.config.base) or not any(map(base_image.may_lend_torch, venvs)):
        return None
    found = (project.base or base_packages.BasePackages(project.config)).contents
    return found if found and found.machine == platform.name else None


def _unique(name: str, venvs: list[PlannedVenv]) -> str:
    if any(venv.name == name for venv in venvs):
        raise BadInput(
            f"Two venvs are named {name}, apart from case and punctuation.", "Rename one of the [venvs.NAME] tables."
        )
    return name


def _export(project: Project, name: str, config: VenvConfig) -> None:
    try:
        project.lock.export(config.uv_flags)
    except uv.UvFailed as error:
        step = (
            "".join(_suggestions(project, config))
            or "Fix that venv's `extras` and `groups` in the config, or run `uv lock`."
        )
        raise BadInput(f"uv cannot make the venv {name}: {project.access.redact(str(error))}", step) from None


def _suggestions(project: Project, config: VenvConfig) -> Iterator[str]:
    extras = project.pyproject.get("project", {}).get("optional-dependencies", {})
    for names, known in (
        (config.extras, extras),
        (config.groups or (), project.pyproject.get("dependency-groups", {})),
    ):
        yield from (did_you_mean(name, known) for name in names if name not in known)


def target_of(project: Project, platform: Platform) -> Target:
    allowed = SpecifierSet(project.lock.data.get("requires-python", ""))
    supported = project.lock.data.get("supported-markers") or [""]
    named = _named_pythons(project)
    targets = []
    for python in named or _PYTHONS:
        releases = [python] if python.count(".") == 2 else [f"{python}.{patch}" for patch in range(100)]
        target = Target(versions.show(versions.parse(python)[:2]), platform)
        if any(release in allowed for release in releases) and any(map(target.matches, supported)):
            targets.append(target)
    if targets:
        return _with_most_wheels(project, targets) if isinstance(project.lock, UnlockedProject) else targets[0]

    wanted = f"Python {' or '.join(named)}" if named else "any Python from 3.10 to 3.14"
    needed = f"Python {allowed}"
    if markers := " or ".join(filter(None, supported)):
        needed += f", where {markers}"
    subject = "project" if isinstance(project.lock, UnlockedProject) else "lock"
    raise BadInput(
        f"The {subject} is not for {wanted} on {platform.docker}: it needs {needed}.",
        "Set `python` or --platform to match the lock, or widen requires-python or environments and run `uv lock`.",
    )


def _named_pythons(project: Project) -> tuple[str, ...]:
    if project.config.python:
        return (project.config.python,)
    if project.base and any(map(project.base.for_venv, venv_configs(project).values())) and project.base.python:
        return (project.base.python,)
    return () if project.config.stack else python_version.allowed(project.folder)


def _with_most_wheels(project: Project, targets: list[Target]) -> Target:
    """Requirements do not say which Python they were written for, but their wheels show it."""
    refusals, lacking = [], {}
    for target in targets:
        try:
            found = resolutions(project, target).values()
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
    allowed = SpecifierSet(project.lock.data.get("requires-python", ""))
    if f"{target.python}.0" in allowed and target.full_version in allowed:
        return target.python
    return f"=={target.python}.*,{allowed}"
