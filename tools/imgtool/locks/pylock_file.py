"""A pylock.toml (PEP 751), whether a project's own or one that uv has just resolved."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import tomlkit
from packaging.markers import Environment, UndefinedComparison, UndefinedEnvironmentName
from packaging.pylock import Pylock, PylockValidationError
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidSdistFilename, canonicalize_name, parse_sdist_filename, parse_wheel_filename

from imgprobe.errors import BadInput
from imgtool.access.placeholders import without_credentials
from imgtool.locks import File, Git, Graph, Package, Resolution, Target

Table = Mapping[str, Any]
NAME = "pylock.toml"
CREATOR = "imgtool"
# uv's pylock.toml does not say what depends on what. A compile needs torch's dependencies, which are among these.
_NEEDED_BY_TORCH = re.compile(
    r"nvidia-(?!ml-py|modelopt|resiliency|cutlass|dali|cudnn-frontend|cuda-nvcc|cuda-crt|nvvm).*|cuda-(bindings|pathfinder)"
    r"|(pytorch-)?triton|filelock|fsspec|jinja2|markupsafe|mpmath|networkx|numpy|setuptools|sympy|typing-extensions"
)


def is_named(name: str) -> bool:
    return bool(re.fullmatch(r"pylock\.([^.]+\.)?toml", os.path.basename(name)))


def validated(lock: Table) -> Pylock:
    if lock.get("created-by") != CREATOR:
        return Pylock.from_dict(lock)
    # imgtool 0.1.0 wrote what an index gave it, such as a file with no hash, or an sdist with an old kind of name.
    repaired = copy.deepcopy(lock)
    for entry in repaired["packages"]:
        for file in (*entry.get("wheels", ()), *(entry[key] for key in ("sdist", "archive") if key in entry)):
            file["hashes"] = file.get("hashes") or {"sha256": ""}
        if "sdist" in entry and "version" in entry:
            entry["sdist"]["name"] = f"{entry['name']}-{entry['version']}.tar.gz"
    return Pylock.from_dict(repaired)


def entries_for(lock: Table, valid: Pylock, target: Target, extras: set[str], groups: set[str]) -> list[Table]:
    """Raises PylockSelectError if the lock is not for the target, or gives it a package twice."""
    allowed = (valid.requires_python or SpecifierSet()).filter(f"{target.python}.{patch}" for patch in range(100))
    python = [target.full_version, *allowed][-1]
    environment = cast("Environment", {**target.environment, "python_full_version": python})
    # Any wheel will do here, since `check` names the packages that have none for the target.
    wheels = (wheel for each in valid.packages for wheel in each.wheels or ())
    tags = list({tag for wheel in wheels for tag in parse_wheel_filename(wheel.filename)[3]})
    selected = valid.select(environment=environment, tags=tags, extras=extras, dependency_groups=groups)
    chosen = {id(each) for each, _ in selected}
    return [entry for entry, each in zip(lock["packages"], valid.packages, strict=True) if id(each) in chosen]


def malformed(path: Path, error: Exception) -> BadInput:
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).splitlines()[0]
    return BadInput(f"{path} is not a valid pylock.toml: {cause}.", "Write it again with the tool that made it.")


MALFORMED = (
    PylockValidationError,
    UndefinedComparison,
    UndefinedEnvironmentName,
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
)


def package(entry: Table, target: Target, beside: Path, project: Path) -> Package:
    """Read one entry. Its relative paths start from the folder `beside`."""
    name, version = str(canonicalize_name(entry["name"])), entry.get("version", "")
    if directory := entry.get("directory"):
        folder = os.path.relpath(beside / directory["path"] / directory.get("subdirectory", ""), project)
        return Package(name, version, folder=folder, editable=directory.get("editable", False))
    if vcs := entry.get("vcs"):
        if vcs["type"] != "git":
            raise ValueError(f"{name} comes from {vcs['type']}, and only git is supported")
        git = Git(_address(vcs, beside), vcs["commit-id"], vcs.get("requested-revision"))
        return Package(name, version, git=git, subdirectory=vcs.get("subdirectory"))

    index, subdirectory = None, None
    if archive := entry.get("archive"):
        file, subdirectory = _file(archive, beside), archive.get("subdirectory")
        wheels, sdist = ([file], None) if file.name.endswith(".whl") else ([], file)
    else:
        wheels = [_file(each, beside) for each in entry.get("wheels", ())]
        sdist = _file(entry["sdist"], beside) if "sdist" in entry else None
        # A package with no index would count as one from a direct address.
        files = [*wheels, *([sdist] if sdist else [])]
        index = without_credentials(entry.get("index") or (files[0].url.rpartition("/")[0] if files else ""))
    if wheels and not version:
        version = str(parse_wheel_filename(wheels[0].name)[1])
    suited = tuple(wheel for wheel in wheels if target.suits(wheel.name))
    return Package(name, version, index, suited, sdist, subdirectory=subdirectory, has_other_wheels=bool(wheels))


def graph(entries: Sequence[Table], packages: Sequence[Package]) -> Graph:
    """Return what each package requires. If the lock does not say, assume what a source build could need."""
    if any("dependencies" in entry for entry in entries):
        return {
            package.name: frozenset(
                canonicalize_name(each["name"]) for each in entry.get("dependencies", ()) if "name" in each
            )
            for entry, package in zip(entries, packages, strict=True)
        }
    assumed = {"torch": frozenset(each.name for each in packages if _NEEDED_BY_TORCH.fullmatch(each.name))}
    wheels = frozenset(each.name for each in packages if each.wheels)
    return assumed | {each.name: wheels for each in packages if not each.wheels and not each.folder}


def _entry_of(package: Package, requires: Iterable[str], project: Path, marker: str = "") -> dict[str, Any]:
    entry: dict[str, Any] = {"name": package.name}
    if package.version and not package.folder:
        entry["version"] = package.version
    if marker:
        entry["marker"] = marker
    entry["dependencies"] = [{"name": name} for name in sorted(requires)]
    below = {"subdirectory": package.subdirectory} if package.subdirectory else {}
    if package.folder:
        entry["directory"] = {"path": package.folder, "editable": package.editable}
    elif package.git:
        revision = {"requested-revision": package.git.revision} if package.git.revision else {}
        entry["vcs"] = {"type": "git", "url": package.git.url, "commit-id": package.git.commit, **revision, **below}
    elif package.files and (package.index is None or not (package.wheels or _has_standard_sdist(package))):
        entry["archive"] = {**_table(package.files[0], project), **below}
    else:
        if package.index and urlsplit(package.index).scheme in ("http", "https"):
            entry["index"] = package.index
        if package.sdist and _has_standard_sdist(package):
            entry["sdist"] = _table(package.sdist, project)
        if package.wheels:
            entry["wheels"] = [_table(wheel, project) for wheel in package.wheels]
    return entry


def _has_standard_sdist(package: Package) -> bool:
    try:
        return package.sdist is not None and parse_sdist_filename(package.sdist.name)[0] == package.name
    except InvalidSdistFilename:
        return False


def _marker_of(target: Target) -> str:
    machine = f"platform_machine == '{target.platform.machine}'"
    return f"python_version == '{target.python}' and sys_platform == 'linux' and {machine}"


def dumps(by_target: Mapping[Target, Resolution], project: Path) -> str:
    """Return one venv's pylock.toml."""
    entries = []
    for target, found in by_target.items():
        names, marker = {each.name for each in found.packages}, _marker_of(target) if len(by_target) > 1 else ""
        entries += [_entry_of(x, names & found.requires.get(x.name, set()), project, marker) for x in found.packages]
    entries.sort(key=lambda entry: entry["name"])
    first = next(iter(by_target.values()))
    own: dict[str, Any] = {"inputs-sha256": "", "from-base": list(first.from_base), **first.digests}
    if first.direct is not None:
        own["direct"] = sorted({name for each in by_target.values() for name in each.direct or ()})
    top = {"lock-version": "1.0", "created-by": CREATOR, "environments": list(map(_marker_of, by_target))}
    blocks = [tomlkit.dumps(top)]
    for entry in entries:
        blocks.append("[[packages]]\n" + "".join(f"{key} = {_inline(value)}\n" for key, value in entry.items()))
    if len(blocks) == 1:
        blocks[0] += "packages = []\n"
    return "\n".join([*blocks, tomlkit.dumps({"tool": {CREATOR: own}})])


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_inline(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return str(tomlkit.item(value).as_string())


def _table(file: File, project: Path) -> dict[str, Any]:
    place = {"path": os.path.relpath(file.local, project)} if file.local else {"url": file.url}
    size = {"size": file.size} if file.size else {}
    name = {"name": file.stated_name} if file.stated_name else {}
    return {**name, **place, **size, "hashes": file.hashes}


def _file(table: Table, beside: Path) -> File:
    return File.hashed(_address(table, beside), table.get("hashes", {}), table.get("size"), table.get("name"))


def _address(table: Table, beside: Path) -> str:
    if "path" in table:
        return Path(os.path.normpath(beside / table["path"])).as_uri()
    return without_credentials(table["url"])
