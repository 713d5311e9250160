"""Whether a lock was made from the project as it now stands.

A lock records the requirements that it was made from, and those are compared. `uv lock --check` needs the
project's Python and submodules, which a check should not, so it is asked only before a refusal.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgtool.config import config_file
from imgtool.locks import uv
from imgtool.locks.lockfile import Entry, Lockfile

_ELSEWHERE = {"git", "url", "path", "directory", "editable", "virtual"}


def require_fresh(lock: Lockfile) -> None:
    try:
        difference = next(_differences(lock), None)
    except (InvalidRequirement, InvalidSpecifier) as error:
        raise BadInput(
            f"A pyproject.toml of the project is not valid: {error}", "Fix that requirement, and run `uv lock`."
        ) from error
    if difference and not _uv_accepts(lock):
        raise BadInput(f"{lock.path} is out of date: {difference}.", f"Run `uv lock` in {lock.folder}.")


def _uv_accepts(lock: Lockfile) -> bool:
    """uv has the last word, where it can give one."""
    try:
        uv.run(lock.folder, "lock", "--check", "--offline", "--no-build")
    except uv.UvFailed:
        return False
    return True


def _differences(lock: Lockfile) -> Iterator[str]:
    root = config_file.read_toml(lock.folder / "pyproject.toml")
    settings = root.get("tool", {}).get("uv", {})
    stated = {canonicalize_name(each["name"]) for each in settings.get("dependency-metadata", ())}
    for entry in lock.entries:
        folder = next(
            (entry["source"][key] for key in ("editable", "virtual", "directory") if key in entry["source"]), None
        )
        if folder and entry["name"] not in stated:
            # A submodule that is not checked out has nothing to compare.
            yield from _of_package(entry, config_file.read_toml(lock.folder / folder / "pyproject.toml"))

    for key, locked in (("override-dependencies", "overrides"), ("constraint-dependencies", "constraints")):
        declared = [each for each in settings.get(key, ()) if isinstance(each, str)]
        yield from _compare(key, declared, [x for x in lock.data.get("manifest", {}).get(locked, ()) if "name" in x])
    wanted = root.get("project", {}).get("requires-python")
    if wanted and "workspace" not in settings and not _same_pythons(wanted, lock.data.get("requires-python", "")):
        yield f"requires-python is now {wanted}"
    for name, sources in settings.get("sources", {}).items():
        yield from _of_source(canonicalize_name(name), sources if isinstance(sources, list) else [sources], lock)


def _of_package(entry: Entry, pyproject: Mapping[str, Any]) -> Iterator[str]:
    project, metadata, name = pyproject.get("project"), entry.get("metadata", {}), entry["name"]
    if project is None:
        return
    if canonicalize_name(project.get("name", name)) != name:
        yield f"{name} is now called {project['name']}"
    if not {"dependencies", "optional-dependencies"} & set(project.get("dynamic", ())):
        extras: dict[str, Any] = {canonicalize_name(k): v for k, v in project.get("optional-dependencies", {}).items()}
        locked: dict[str, list[Entry]] = {}
        for each in metadata.get("requires-dist", ()):
            for extra in _extras_of(each.get("marker", "")):
                locked.setdefault(extra, []).append(each)
        for extra, declared in {**dict.fromkeys(locked, ()), "": project.get("dependencies", ()), **extras}.items():
            yield from _compare(f"{name}[{extra}]" if extra else name, declared, locked.get(extra, ()), name)

    groups = {canonicalize_name(k): v for k, v in pyproject.get("dependency-groups", {}).items()}
    for group, declared in groups.items():
        legacy = group == "dev" and "dev-dependencies" in pyproject.get("tool", {}).get("uv", {})
        # The lock has included groups spelt out, and is silent on the groups of a package that is no member.
        if all(isinstance(each, str) for each in declared) and not legacy and _is_member(entry):
            yield from _compare(f"the group {group}", declared, metadata.get("requires-dev", {}).get(group, ()), name)


def _is_member(entry: Entry) -> bool:
    return "requires-dev" in entry.get("metadata", {}) or "." in entry["source"].values()


def _extras_of(marker: str) -> list[str]:
    words = str(Marker(marker)).split('extra == "')[1:] if "extra" in marker else []
    return [word.partition('"')[0] for word in words] or [""]


def _compare(where: str, declared: Iterable[str], locked: Iterable[Entry], itself: str = "") -> Iterator[str]:
    requirements = [Requirement(text) for text in declared]
    recorded: dict[str, list[Entry]] = {}
    for each in locked:
        recorded.setdefault(each["name"], []).append(each)
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        # uv leaves out what no Python of the project needs.
        droppable = name == itself or "python" in str(requirement.marker)
        if not droppable and not any(_matches(requirement, each) for each in recorded.get(name, ())):
            yield f"{where} now needs {requirement.name}{requirement.specifier}"
    names = {canonicalize_name(each.name) for each in requirements}
    if itself not in names:  # an extra that names its own package may be spelt out in the lock
        yield from (f"{where} no longer needs {name}" for name in recorded if name not in names)


def _matches(requirement: Requirement, locked: Entry) -> bool:
    extras = {canonicalize_name(extra) for extra in requirement.extras} == set(locked.get("extras", ()))
    return extras and (
        bool(_ELSEWHERE & locked.keys()) or requirement.specifier == SpecifierSet(locked.get("specifier", ""))
    )


def _same_pythons(first: str, second: str) -> bool:
    """uv rewrites the range, so it is compared by what it allows."""
    samples = [f"3.{minor}.{patch}" for minor in range(8, 20) for patch in (0, 99)]
    return list(SpecifierSet(first).filter(samples)) == list(SpecifierSet(second).filter(samples))


def _of_source(name: str, sources: list[Entry], lock: Lockfile) -> Iterator[str]:
    """Report a git source that is locked at another revision than any that the project now names."""
    wanted = {each.get("rev") or each.get("tag") or each.get("branch") for each in sources if "git" in each}
    queries = [
        parse_qs(urlsplit(e["source"]["git"]).query) for e in lock.entries if e["name"] == name and "git" in e["source"]
    ]
    locked = {(query.get("rev") or query.get("tag") or query.get("branch") or [None])[0] for query in queries}
    overridden = any(each.get("name") == name for each in lock.data.get("manifest", {}).get("overrides", ()))
    if wanted and locked and not wanted & locked and not overridden:
        yield f"{name} now comes from another git revision"
