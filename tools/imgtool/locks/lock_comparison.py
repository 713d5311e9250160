"""Compares the requirements that a lock records with the project's. It finds fewer changes than uv does."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imgtool.config import config_file, platforms
from imgtool.locks.lockfile import Entry, Lockfile
from imgtool.plan.target import Target

_FOLDERS = ("editable", "virtual", "directory")
_ELSEWHERE = {"git", "url", "path", *_FOLDERS}


def local_folders(lock: Lockfile) -> dict[str, Path]:
    return {x["name"]: lock.folder / x["source"][key] for x in lock.entries for key in _FOLDERS if key in x["source"]}


def differences(lock: Lockfile) -> Iterator[str]:
    """Yield a clause for each change."""
    root = config_file.read_toml(lock.folder / "pyproject.toml")
    settings = root.get("tool", {}).get("uv", {})
    wanted = root.get("project", {}).get("requires-python")
    if wanted and "workspace" not in settings and not _same_pythons(wanted, lock.data.get("requires-python", "")):
        yield f"requires-python is now {wanted}"
    if "project" not in root and lock.folder in local_folders(lock).values():
        yield "pyproject.toml no longer has a [project] table"

    targets, folders = _targets(lock), local_folders(lock)
    stated = {canonicalize_name(each["name"]) for each in settings.get("dependency-metadata", ())}
    for entry in lock.entries:
        if entry["source"].keys() & _FOLDERS and entry["name"] not in stated:
            # A submodule that is not checked out has nothing to compare.
            folder = lock.folder / next(entry["source"][key] for key in _FOLDERS if key in entry["source"])
            yield from _of_package(entry, config_file.read_toml(folder / "pyproject.toml"), targets)

    for key, locked in (("override-dependencies", "overrides"), ("constraint-dependencies", "constraints")):
        declared = [each for each in settings.get(key, ()) if isinstance(each, str)]
        recorded = [each for each in lock.data.get("manifest", {}).get(locked, ()) if "name" in each]
        yield from _compare(key, declared, recorded, targets)
    for name, sources in settings.get("sources", {}).items():
        yield from _of_source(canonicalize_name(name), sources if isinstance(sources, list) else [sources], lock)
    yield from _new_members(lock.folder, settings.get("workspace", {}), folders)


def _targets(lock: Lockfile) -> list[Target]:
    """Markers are compared by what they select for each image that could be built, since uv rewrites their text."""
    allowed = SpecifierSet(lock.data.get("requires-python", ""))
    every = (Target(f"3.{minor}", platform) for minor in range(10, 16) for platform in platforms.ALL)
    return [target for target in every if target.full_version in allowed]


def _of_package(entry: Entry, pyproject: Mapping[str, Any], targets: Sequence[Target]) -> Iterator[str]:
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
            where = f"{name}[{extra}]" if extra else name
            yield from _compare(where, declared, locked.get(extra, ()), targets, name, extra)

    # The lock is silent on the groups of a package that is no member.
    if "requires-dev" in metadata or "." in entry["source"].values():
        groups: dict[str, Any] = {canonicalize_name(k): v for k, v in pyproject.get("dependency-groups", {}).items()}
        legacy = pyproject.get("tool", {}).get("uv", {}).get("dev-dependencies", ())
        recorded = metadata.get("requires-dev", {})
        for group in dict.fromkeys([*groups, *recorded]):
            declared = [*_of_group(group, groups), *(legacy if group == "dev" else ())]
            yield from _compare(f"the group {group}", declared, recorded.get(group, ()), targets, name)


def _of_group(group: str, groups: Mapping[str, Any]) -> Iterator[str]:
    """The lock has included groups spelt out."""
    waiting, seen = [group], {group}
    while waiting:
        for each in groups.get(waiting.pop(), ()):
            if isinstance(each, str):
                yield each
            elif (included := canonicalize_name(each.get("include-group", ""))) not in seen:
                seen.add(included)
                waiting.append(included)


def _extras_of(marker: str) -> list[str]:
    words = str(Marker(marker)).split('extra == "')[1:] if "extra" in marker else []
    return [word.partition('"')[0] for word in words] or [""]


def _compare(
    where: str,
    declared: Iterable[str],
    locked: Sequence[Entry],
    targets: Sequence[Target],
    itself: str = "",
    extra: str = "",
) -> Iterator[str]:
    try:
        requirements = [Requirement(text) for text in declared]
    except InvalidRequirement:
        # uv takes some that are not standard, such as an address with no space before its marker.
        return
    # A marker of the project's own that names an extra cannot be matched with the lock's.
    unsure = {itself, *(canonicalize_name(each.name) for each in requirements if "extra" in str(each.marker))}
    names_itself = any(canonicalize_name(each.name) == itself for each in requirements)
    for target in targets:
        needed = [each for each in requirements if target.matches(str(each.marker or ""))]
        recorded = [each for each in locked if target.matches(_for_extra(each.get("marker", ""), extra))]
        for requirement in needed:
            name = canonicalize_name(requirement.name)
            if name not in unsure and not any(_matches(requirement, x) for x in recorded if x["name"] == name):
                yield f"{where} now needs {requirement.name}{requirement.specifier}"
        if not names_itself:  # An extra that names its own package may be spelt out in the lock.
            names = unsure | {canonicalize_name(each.name) for each in needed}
            yield from (f"{where} no longer needs {each['name']}" for each in recorded if each["name"] not in names)


def _for_extra(marker: str, extra: str) -> str:
    """A target is evaluated with no extra, so the test for this extra is turned into a test for none."""
    return marker.replace(f"extra == '{extra}'", "extra == ''")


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
    """Report a package that is locked at another folder or git revision than any that the project now names."""
    locked = [entry["source"] for entry in lock.entries if entry["name"] == name]
    if not locked or name in lock.overridden:
        return
    revisions = {each.get("rev") or each.get("tag") or each.get("branch") for each in sources if "git" in each}
    queries = [parse_qs(urlsplit(each["git"]).query) for each in locked if "git" in each]
    pinned = {(query.get("rev") or query.get("tag") or query.get("branch") or [None])[0] for query in queries}
    if revisions and pinned and not revisions & pinned:
        yield f"{name} now comes from another git revision"

    # A source applies only to the root's own requirements, and there only where its conditions are met.
    only = sources[0] if len(sources) == 1 and not sources[0].keys() & {"marker", "extra", "group"} else {}
    if name in _required_by_root(lock):
        places = {_place(lock, each[key]) for each in locked for key in ("path", *_FOLDERS) if key in each}
        if "path" in only and "git" not in only and _place(lock, only["path"]) not in places:
            yield f"{name} now comes from {only['path']}"
        for kind in ("git", "url"):
            if kind in only and not any(kind in each for each in locked):
                yield f"{name} now has a `{kind}` source"


def _required_by_root(lock: Lockfile) -> set[str]:
    roots = [entry.get("metadata", {}) for entry in lock.entries if "." in entry["source"].values()]
    lists = [each for root in roots for each in (root.get("requires-dist", ()), *root.get("requires-dev", {}).values())]
    return {requirement["name"] for each in lists for requirement in each}


def _place(lock: Lockfile, path: str) -> str:
    return os.path.realpath(lock.folder / path.removeprefix("file://"))


def _new_members(root: Path, workspace: Mapping[str, Any], locked: Mapping[str, Path]) -> Iterator[str]:
    def matching(key: str) -> set[Path]:
        patterns = [each for each in workspace.get(key, ()) if each and not Path(each).is_absolute()]
        return {path for pattern in patterns for path in root.glob(f"{pattern}/pyproject.toml")}

    excluded = [path.parent for path in matching("exclude")]
    for path in sorted(matching("members")):
        pyproject = config_file.read_toml(path)
        name = canonicalize_name(pyproject.get("project", {}).get("name", ""))
        managed = pyproject.get("tool", {}).get("uv", {}).get("managed", True)
        if name and managed and name not in locked and not any(map(path.is_relative_to, excluded)):
            yield f"{name} is a new member of the workspace"
