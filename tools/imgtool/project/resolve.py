"""Reads a project's lock into venvs, for one Python on one platform."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imgprobe import versions
from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool.config import config_file
from imgtool.config.platforms import Platform
from imgtool.config.schema import VenvConfig
from imgtool.locks import uv
from imgtool.plan.inputs import Resolved
from imgtool.plan.model import PlannedVenv
from imgtool.plan.target import Target
from imgtool.project import advisory_files, cuda_sources, torch_requirements
from imgtool.project.lookup import Project

DEFAULT_VENV = "/opt/venv"
# The default base's Python comes first.
_PYTHONS = ("3.13", "3.12", "3.14", "3.11", "3.10")


def inferred_venvs(project: Project) -> dict[str, VenvConfig]:
    """Return the default venv, and one for each extra or group of the project that conflicts with another."""
    venvs = {"default": VenvConfig()}
    root = canonicalize_name(project.pyproject.get("project", {}).get("name", ""))
    items = [item for conflict in project.lock.data.get("conflicts", ()) for item in conflict]
    for kind in ("extra", "group"):
        for name in sorted({item[kind] for item in items if kind in item and item.get("package") == root}):
            venvs[f"{name}-{kind}" if name in venvs else name] = VenvConfig.model_validate({f"{kind}s": [name]})
    return venvs


def resolve(project: Project, platform: Platform) -> Resolved:
    target = _target(project, platform)
    configs = project.config.venvs or inferred_venvs(project)
    # uv takes a tenth of a second for each, and NeMo RL has a dozen.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda item: _export(project, *item), configs.items()))

    venvs: list[PlannedVenv] = []
    for name, config in configs.items():
        packages, requires = project.lock.select(_selection(config), target)
        path = config.path or (f"/opt/venvs/{name}" if venvs else DEFAULT_VENV)
        for other in venvs:
            if PurePosixPath(path).is_relative_to(other.path) or PurePosixPath(other.path).is_relative_to(path):
                raise BadInput(
                    f"The venvs {other.name} and {name} overlap, at {path}.",
                    "Give each venv its own `path`, with neither inside the other.",
                )
        # A project that is built on a base with torch switches torch off in its lock.
        bare = not {"torch", "triton"} & {package.name for package in packages}
        shared = bare if config.system_site_packages is None else config.system_site_packages
        venvs.append(
            PlannedVenv(_unique(canonicalize_name(name), venvs), path, target.python, packages, requires, shared)
        )
    return Resolved(
        project.name,
        project.lock.sha256,
        target,
        _request(project, target),
        tuple(venvs),
        local_packages=project.lock.local_packages,
        overridden=project.lock.overridden,
        torch_requirements=torch_requirements.find(project.lock, venvs, target),
        nvcc_uses=cuda_sources.find(project, venvs, target),
        advisories=advisory_files.load(project),
    )


def _unique(name: str, venvs: list[PlannedVenv]) -> str:
    if any(venv.name == name for venv in venvs):
        raise BadInput(
            f"Two venvs are named {name}, apart from case and punctuation.", "Rename one of the [venvs.NAME] tables."
        )
    return name


def _selection(config: VenvConfig) -> tuple[str, ...]:
    flags = [f"--package={config.package}"] if config.package else []
    flags += [f"--extra={extra}" for extra in sorted(config.extras)]
    if config.groups is not None:
        flags += ["--no-default-groups", *(f"--group={group}" for group in sorted(config.groups))]
    return tuple(flags)


def _export(project: Project, name: str, config: VenvConfig) -> None:
    try:
        project.lock.export(_selection(config))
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


def _target(project: Project, platform: Platform) -> Target:
    allowed = SpecifierSet(project.lock.data.get("requires-python", ""))
    supported = project.lock.data.get("supported-markers") or [""]
    pin = project.folder / ".python-version"
    named = project.config.python
    if not named and not project.config.stack and pin.is_file():
        pinned = versions.parse(config_file.read_text(pin).strip())
        if len(pinned) > 1:
            named = versions.show(pinned[:2])
    candidates = (named,) if named else _PYTHONS
    for python in candidates:
        target = Target(python, platform)
        if any(f"{python}.{patch}" in allowed for patch in range(100)) and any(map(target.matches, supported)):
            return target
    wanted = f"Python {named}" if named else "any Python from 3.10 to 3.14"
    needed = f"Python {allowed}"
    if limits := " or ".join(filter(None, supported)):
        needed += f", where {limits}"
    raise BadInput(
        f"The lock is not for {wanted} on {platform.docker}: it needs {needed}.",
        "Set `python` or --platform to match the lock, or widen requires-python or environments and run `uv lock`.",
    )


def _request(project: Project, target: Target) -> str:
    """Return the version request for the image's Python. Usually any patch release will do."""
    allowed = SpecifierSet(project.lock.data.get("requires-python", ""))
    if f"{target.python}.0" in allowed and target.full_version in allowed:
        return target.python
    return f"=={target.python}.*,{allowed}"
