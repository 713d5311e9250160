"""A pylock.toml (PEP 751), whether a project's own or one that uv has just resolved."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomlkit
from packaging.markers import InvalidMarker, UndefinedEnvironmentName
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from imgprobe.errors import BadInput
from imgtool.plan.packages import File, Git, Package, without_credentials
from imgtool.plan.target import Target

Table = Mapping[str, Any]
Graph = dict[str, frozenset[str]]
NAME = "pylock.toml"
CREATOR = "imgtool"
_MEMBERSHIP = re.compile(r"""['"]([^'"]+)['"]\s+(not\s+)?in\s+(extras|dependency_groups)""")
# uv's pylock.toml does not say what depends on what. A compile needs torch's dependencies, which are among these.
_NEEDED_BY_TORCH = re.compile(
    r"nvidia-(?!ml-py|modelopt|resiliency|cutlass|dali|cudnn-frontend|cuda-nvcc|cuda-crt|nvvm).*|cuda-(bindings|pathfinder)"
    r"|(pytorch-)?triton|filelock|fsspec|jinja2|markupsafe|mpmath|networkx|numpy|setuptools|sympy|typing-extensions"
)


def is_named(name: str) -> bool:
    return bool(re.fullmatch(r"pylock\.([^.]+\.)?toml", os.path.basename(name)))


def is_for(lock: Table, target: Target) -> bool:
    allowed = SpecifierSet(lock.get("requires-python", ""))
    has_python = any(f"{target.python}.{patch}" in allowed for patch in range(100))
    return has_python and any(map(target.matches, lock.get("environments") or [""]))


def entries_for(lock: Table, target: Target, extras: Iterable[str], groups: Iterable[str]) -> list[Table]:
    chosen = {"extras": set(map(canonicalize_name, extras)), "dependency_groups": set(map(canonicalize_name, groups))}

    def decided(match: re.Match[str]) -> str:
        is_true = (canonicalize_name(match[1]) in chosen[match[3]]) != bool(match[2])
        return "os_name == 'posix'" if is_true else "os_name != 'posix'"

    return [each for each in lock["packages"] if target.matches(_MEMBERSHIP.sub(decided, each.get("marker", "")))]


def malformed(path: Path, error: Exception) -> BadInput:
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).splitlines()[0]
    return BadInput(f"{path} is not a valid pylock.toml: {cause}.", "Write it again with the tool that made it.")


MALFORMED = (KeyError, TypeError, ValueError, AttributeError, InvalidMarker, UndefinedEnvironmentName)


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
            package.name: frozenset(canonicalize_name(each["name"]) for each in entry.get("dependencies", ()))
            for entry, package in zip(entries, packages, strict=True)
        }
    assumed = {"torch": frozenset(each.name for each in packages if _NEEDED_BY_TORCH.fullmatch(each.name))}
    wheels = frozenset(each.name for each in packages if each.wheels)
    return assumed | {each.name: wheels for each in packages if not each.wheels and not each.folder}


def entry_of(package: Package, requires: Iterable[str], project: Path, marker: str = "") -> dict[str, Any]:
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
    elif package.index is None and package.files:
        entry["archive"] = {**_table(package.files[0], project), **below}
    else:
        if package.index and urlsplit(package.index).scheme in ("http", "https"):
            entry["index"] = package.index
        if package.sdist:
            entry["sdist"] = _table(package.sdist, project)
        if package.wheels:
            entry["wheels"] = [_table(wheel, project) for wheel in package.wheels]
    return entry


def marker_of(target: Target) -> str:
    machine = f"platform_machine == '{target.platform.machine}'"
    return f"python_version == '{target.python}' and sys_platform == 'linux' and {machine}"


def dumps(entries: Iterable[Table], targets: Iterable[Target], own: Table) -> str:
    """Return a pylock.toml, with `own` as its [tool.imgtool] table."""
    top = {"lock-version": "1.0", "created-by": CREATOR, "environments": list(map(marker_of, targets))}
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
    return {**place, **size, "hashes": {"sha256": file.sha256} if file.sha256 else {}}


def _file(table: Table, beside: Path) -> File:
    return File(_address(table, beside), table.get("hashes", {}).get("sha256"), table.get("size"))


def _address(table: Table, beside: Path) -> str:
    if "path" in table:
        return Path(os.path.normpath(beside / table["path"])).as_uri()
    return without_credentials(table["url"])
