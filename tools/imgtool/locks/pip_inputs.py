"""What `uv pip compile` is given for a venv: its requirements files, local packages, extras and groups."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgprobe.suggestions import did_you_mean
from imgtool.access import placeholders
from imgtool.config import config_file, pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import VenvConfig
from imgtool.locks import Target, local_packages, name_in

_INCLUDE = re.compile(r"(?:-[rc]|--requirements?|--constraints?)[\s=]*(.+)")
_ADDRESS = re.compile(r"(?:https?://|\$\{)[^\s\"']+")
_LOCAL = re.compile(r"^(-e|--editable|[\"']?[./$])|file:|@\s*[./$]|^[\w.-]+/")

PROJECT = "."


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
    stated: list[Any] = field(default_factory=list)
    """These are the entries of pyproject.toml files that the venv takes."""
    packages: list[Pyproject] = field(default_factory=list)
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

    def required_of(self, names: Iterable[str], target: Target) -> tuple[str, ...]:
        """Return the versions that the project asks for of these packages, which uv was told to leave out."""

        def on(name: str, lines: Iterable[object]) -> list[Requirement]:
            return list(
                filter(None, (parse_requirement(x) for x in lines if isinstance(x, str) and name_in(x) == name))
            )

        lines = [*self.in_files.lines, *self.stated, *self.settings.get("constraint-dependencies", ())]
        found = set()
        for name in names:
            for each in on(name, self.settings.get("override-dependencies", ())) or on(name, lines):
                if each.specifier and target.matches(str(each.marker or "")):
                    found.add(f"{name}{each.specifier}")
        return tuple(sorted(found))


def _digest(inputs: object) -> str:
    without_logins = re.sub(r"://[^/\s]*@", "://", json.dumps(inputs, sort_keys=True, default=str))
    return hashlib.sha256(without_logins.encode()).hexdigest()


def of_venv(root: Pyproject, config: VenvConfig, sources: Iterable[str], excluded: tuple[str, ...]) -> PipInputs:
    files = [name for name in sources if name != PROJECT]
    in_files = read_requirements(root.folder / name for name in files)
    inputs = PipInputs(in_files=in_files, declared=[root.uv], excluded=excluded, settings=root.uv_settings)
    inputs.arguments += [f"./{name}" if name.startswith("-") else name for name in files]

    has_project = any((PROJECT in sources, config.extras, config.all_extras, config.package, config.all_packages))
    members = _members(root, config) if has_project else {}
    offered = {extra for path, member in members.items() for extra in _add_member(inputs, path, member, config)}
    if "*" not in offered:
        require_known("extra", config.extras, offered)

    require_known("group", config.groups or (), root.group_names)
    groups = root.groups_of(config, with_defaults=has_project and not config.package)
    for name in sorted(groups & root.groups.keys()):
        inputs.arguments.append(f"--group={name}")
        inputs.stated += root.groups[name]
    inputs.lines += root.uv.get("dev-dependencies", ()) if "dev" in groups else ()
    inputs.declared += [root.groups] if groups else []

    scripts = [os.path.dirname(x) or PROJECT for x in files if x.endswith((pyproject.NAME, *pyproject.SETUP_FILES))]
    paths = [*members, *scripts, *in_files.local_paths, *([PROJECT] if groups & root.groups.keys() else [])]
    inputs.packages = local_packages.reached(root.folder, paths)
    return inputs


def require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if canonicalize_name(name) not in known:
            step = f"{did_you_mean(name, sorted(known))}Fix that {kind} in the config."
            raise BadInput(f"The project has no {kind} {name}.", step)


def _members(root: Pyproject, config: VenvConfig) -> dict[str, Pyproject]:
    """Return the local packages that the venv asks for, by their paths."""
    found = {PROJECT: root} if root.declares_package else {}
    if config.package or config.all_packages or not found:
        found |= {f"./{folder.relative_to(root.folder)}": pyproject.read(folder) for folder in root.members}
    if not config.package:
        return found
    require_known("package", [config.package], [each.name for each in found.values()])
    return {path: each for path, each in found.items() if each.name == canonicalize_name(config.package)}


def _add_member(inputs: PipInputs, path: str, member: Pyproject, config: VenvConfig) -> set[str]:
    """Add a local package, and return its extras. `*` stands for those that only its build backend knows."""
    inputs.declared += [member.project.get("dependencies"), member.project.get("optional-dependencies")]
    if local_packages.is_dynamic(member):
        # A setup script usually reads its requirements from one of these files.
        read = [config_file.read_text(each) for each in sorted(member.folder.glob("*requirements*.txt"))]
        inputs.declared += [list(member.setup_files.values()), read]
    offered, extras = set(member.extras), pyproject.names(config.extras)
    if not member.is_dynamic("optional-dependencies"):
        extras = set(offered) if config.all_extras else extras & offered
    elif config.all_extras:
        raise BadInput("`all-extras` needs extras that are listed in pyproject.toml.", "Name each of them in `extras`.")
    else:
        offered.add("*")
    chosen = sorted(extras - pyproject.names(config.exclude_extras))
    inputs.stated += [*member.dependencies, *(line for extra in chosen for line in member.extras.get(extra, ()))]

    has_script = "setup.py" in member.setup_files or (member.setup_files and not member.project)
    if member.uv.get("package", "build-system" in member.tables or has_script):
        inputs.lines.append(f"-e {path}" + (f"[{','.join(chosen)}]" if chosen else ""))
    else:
        inputs.arguments += [f"{path}/{pyproject.NAME}", *(f"--extra={extra}" for extra in chosen)]
    return offered
