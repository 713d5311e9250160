"""What `uv pip compile` is given for a venv: its requirements files, local packages, extras and groups."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool import uv
from imgtool.access import placeholders
from imgtool.config import config_file
from imgtool.config.schema import VenvConfig
from imgtool.locks import local_packages

_INCLUDE = re.compile(r"(?:-[rc]|--requirements?|--constraints?)[\s=]*(.+)")
_ADDRESS = re.compile(r"(?:https?://|\$\{)[^\s\"']+")
_LOCAL = re.compile(r"^(-e|--editable|[\"']?[./$])|file:|@\s*[./$]|^[\w.-]+/")

PROJECT = "."
_SETUP_FILES = ("setup.py", "setup.cfg")


@dataclass
class RequirementLines:
    files: list[Path] = field(default_factory=list)
    """These are the files that were read, with those that `-r` and `-c` name."""
    lines: list[str] = field(default_factory=list)

    @property
    def addresses(self) -> list[str]:
        return [address for line in self.lines for address in _ADDRESS.findall(line)]

    @property
    def local_paths(self) -> list[str]:
        """Return the paths of the local packages, which uv reads from the project's folder."""
        lines = [line for line in self.lines if _LOCAL.search(line)]
        words = (re.sub(r"^((-e|--editable)[\s=]*)?(\w[\w.\[\], -]*@\s*)?", "", line) for line in lines)
        return [re.split(r"\s*;|\s--|\[|#", word)[0].strip("\"' ") for word in words if not word.startswith("-")]

    def has_option(self, option: str) -> bool:
        return any(re.match(rf"{option}(?![\w-])", line) for line in self.lines)

    @property
    def hashes(self) -> dict[str, set[tuple[str, str]]]:
        """Return each algorithm and digest that `--hash` or an address allows, by the package's or the file's name."""
        allowed: dict[str, set[tuple[str, str]]] = {}
        for line in self.lines:
            if found := re.findall(r"(?:--hash[=\s][\"']?|[#&](?=sha\d|md5))(\w+)[:=](\w+)", line):
                requirement = parse_requirement(line)
                bare = unquote(re.split(r"[\s?#;]", line)[0].rpartition("/")[2])
                name = canonicalize_name(requirement.name) if requirement else bare
                allowed.setdefault(name, set()).update((each.lower(), digest.lower()) for each, digest in found)
        return allowed


def read_requirements(paths: Iterable[Path]) -> RequirementLines:
    found, pending = RequirementLines(), list(paths)
    while pending:
        path = Path(os.path.normpath(pending.pop(0)))
        if path in found.files:
            continue
        if not path.is_file():
            raise BadInput(
                f"The requirements file {path} does not exist.",
                "Fix the `requirements` key, or the -r or -c line, that names it.",
            )
        found.files.append(path)
        for text in re.sub(r"(?m)(^|[ \t])#.*", "", config_file.read_text(path)).replace("\\\n", " ").split("\n"):
            if line := " ".join(text.split()):
                found.lines.append(line)
            if (included := _INCLUDE.fullmatch(line)) and "://" not in line:
                pending.append(path.parent / os.path.expandvars(included[1].strip("\"'")))
    return found


def parse_requirement(line: str) -> Requirement | None:
    """Return the line's requirement, or None if it is an option, a path or a bare address."""
    try:
        return Requirement(re.split(r"\s--", line)[0])
    except InvalidRequirement:
        return None


def pinned_names(lines: Iterable[str]) -> set[str]:
    requirements = filter(None, map(parse_requirement, lines))
    return {
        canonicalize_name(each.name)
        for each in requirements
        if any(part.operator in ("==", "===") and "*" not in part.version for part in each.specifier)
    }


@dataclass
class PipInputs:
    arguments: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    """These requirements are in no file of the project."""
    in_files: RequirementLines = field(default_factory=RequirementLines)
    declared: list[Any] = field(default_factory=list)
    """This is all that pyproject.toml, setup.py and setup.cfg say about dependencies."""
    excluded: tuple[str, ...] = ()
    """These packages are left out, with the dependencies that only they have."""

    packages: list[Path] = field(default_factory=list)
    """uv may read these local packages."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """These are the project's settings for uv, wherever it keeps them."""

    @property
    def indirect_digest(self) -> str:
        """This changes with the inputs that `digest` lacks, whose changes need not change what is installed."""
        lines = [placeholders.expanded(line) for line in self.in_files.lines if "${" in line]
        variables = [placeholders.of(self.in_files.lines).conceal(line) for line in lines]
        return _digest([self.settings, local_packages.digest(self.packages), variables])

    @property
    def digest(self) -> str:
        """This changes whenever the project asks for other packages, and not when a comment changes."""
        return _digest([self.arguments, self.lines, self.in_files.lines, self.declared])


def _digest(inputs: object) -> str:
    without_logins = re.sub(r"://[^/\s]*@", "://", json.dumps(inputs, sort_keys=True, default=str))
    return hashlib.sha256(without_logins.encode()).hexdigest()


def declares_project(folder: Path) -> bool:
    if "project" in config_file.read_toml(folder / "pyproject.toml") or (folder / "setup.py").is_file():
        return True
    return (folder / "setup.cfg").is_file() and "install_requires" in config_file.read_text(folder / "setup.cfg")


def of_venv(folder: Path, config: VenvConfig, sources: Iterable[str], excluded: tuple[str, ...]) -> PipInputs:
    files = [name for name in sources if name != PROJECT]
    inputs = PipInputs(in_files=read_requirements(folder / name for name in files), excluded=excluded)
    inputs.arguments += [f"./{name}" if name.startswith("-") else name for name in files]
    pyproject = config_file.read_toml(folder / "pyproject.toml")
    inputs.declared.append(uv.in_pyproject(folder))
    inputs.settings = uv.settings(folder)

    has_project = PROJECT in sources or bool(
        config.extras or config.all_extras or config.package or config.all_packages
    )
    members = _members(folder, config) if has_project else []
    offered = {extra for member in members for extra in _add_member(inputs, folder, member, config)}
    if "*" not in offered:
        require_known("extra", config.extras, offered)
    _add_groups(inputs, pyproject, config, has_project)
    has_groups = any(each.startswith("--group=") for each in inputs.arguments)
    scripts = [os.path.dirname(name) or PROJECT for name in files if name.endswith(("pyproject.toml", *_SETUP_FILES))]
    paths = [*members, *scripts, *inputs.in_files.local_paths, *([PROJECT] if has_groups else [])]
    inputs.packages = local_packages.reached(folder, paths)
    return inputs


def require_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = sorted(map(canonicalize_name, known))
    for name in names:
        if canonicalize_name(name) not in known:
            raise BadInput(
                f"The project has no {kind} {name}.", did_you_mean(name, known) + f"Fix that {kind} in the config."
            )


def _members(folder: Path, config: VenvConfig) -> list[str]:
    """Return the folders of the local packages that the venv asks for."""
    root = [PROJECT] if declares_project(folder) else []
    others = [f"./{path.relative_to(folder)}" for path in local_packages.members(folder)]
    if config.package:
        names = {each: config_file.read_toml(folder / each / "pyproject.toml") for each in [*root, *others]}
        by_name = {canonicalize_name(data.get("project", {}).get("name", "")): each for each, data in names.items()}
        require_known("package", [config.package], by_name)
        return [by_name[canonicalize_name(config.package)]]
    return [*root, *others] if config.all_packages or not root else root


def _add_member(inputs: PipInputs, folder: Path, member: str, config: VenvConfig) -> set[str]:
    """Add a local package, and return its extras. `*` stands for those that only its build backend knows."""
    pyproject = config_file.read_toml(folder / member / "pyproject.toml")
    project = pyproject.get("project", {})
    scripts = [config_file.read_text(folder / member / n) for n in _SETUP_FILES if (folder / member / n).is_file()]
    inputs.declared += [project.get("dependencies"), project.get("optional-dependencies")]
    offered = set(map(str, map(canonicalize_name, project.get("optional-dependencies", {}))))
    if not project or {"dependencies", "optional-dependencies"} & set(project.get("dynamic", ())):
        # A setup script usually reads its requirements from one of these files.
        read = [config_file.read_text(path) for path in sorted((folder / member).glob("*requirements*.txt"))]
        inputs.declared += [scripts, read]
    if not project or "optional-dependencies" in project.get("dynamic", ()):
        if config.all_extras:
            raise BadInput(
                "`all-extras` needs extras that are listed in pyproject.toml.", "Name each of them in `extras`."
            )
        offered.add("*")

    extras = {str(canonicalize_name(each)) for each in config.extras}
    if "*" not in offered:
        extras = offered if config.all_extras else extras & offered
    extras -= set(map(canonicalize_name, config.exclude_extras))
    is_package = "build-system" in pyproject or bool(
        scripts and (not project or (folder / member / "setup.py").exists())
    )
    if pyproject.get("tool", {}).get("uv", {}).get("package", is_package):
        inputs.lines.append(f"-e {member}" + (f"[{','.join(sorted(extras))}]" if extras else ""))
    else:
        inputs.arguments += [f"{member}/pyproject.toml", *(f"--extra={extra}" for extra in sorted(extras))]
    return offered


def _add_groups(inputs: PipInputs, pyproject: Mapping[str, Any], config: VenvConfig, has_project: bool) -> None:
    settings = pyproject.get("tool", {}).get("uv", {})
    defined = {str(canonicalize_name(name)): each for name, each in pyproject.get("dependency-groups", {}).items()}
    legacy = settings.get("dev-dependencies", [])
    known = [*defined, *(["dev"] if legacy else [])]
    require_known("group", config.groups or (), known)

    chosen = config.groups
    if chosen is None:
        chosen = settings.get("default-groups", ["dev"]) if has_project and not config.package else []
    names = set(known) if config.all_groups or isinstance(chosen, str) else set(map(canonicalize_name, chosen))
    names -= set(map(canonicalize_name, config.exclude_groups))
    inputs.arguments += [f"--group={name}" for name in sorted(names & defined.keys())]
    if "dev" in names:
        inputs.lines += legacy
    if names:
        inputs.declared.append(defined)
