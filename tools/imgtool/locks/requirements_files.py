"""What imgtool must know of requirements files beside uv's resolution of them: pins, hashes, logins and options."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgtool.config import config_file

_INCLUDE = re.compile(r"(?:-[rc]|--requirements?|--constraints?)[\s=]*(.+)")
_ADDRESS = re.compile(r"https?://[^\s\"']+")
_LOCAL = re.compile(r"^(-e|--editable|[\"']?[./])|file:|@\s*[./$]|^[\w.-]+/")


@dataclass
class RequirementLines:
    files: list[Path] = field(default_factory=list)
    """These are the files that were read, with those that `-r` and `-c` name."""
    lines: list[str] = field(default_factory=list)

    @property
    def addresses(self) -> list[str]:
        return [os.path.expandvars(address) for line in self.lines for address in _ADDRESS.findall(line)]

    @property
    def has_local_packages(self) -> bool:
        return any(_LOCAL.search(line) for line in self.lines)

    def has_option(self, option: str) -> bool:
        return any(re.match(rf"{option}(?![\w-])", line) for line in self.lines)

    @property
    def hashes(self) -> dict[str, set[str]]:
        """Return the SHA-256 hashes that `--hash` allows for each package."""
        allowed: dict[str, set[str]] = {}
        for line in self.lines:
            if (found := re.findall(r"--hash[=\s]sha256:(\w+)", line)) and (requirement := parse(line)):
                allowed.setdefault(canonicalize_name(requirement.name), set()).update(found)
        return allowed


def read(paths: Iterable[Path]) -> RequirementLines:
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
        for text in config_file.read_text(path).replace("\\\n", " ").splitlines():
            if line := " ".join(re.sub(r"(^|\s)#.*", "", text).split()):
                found.lines.append(line)
            if (included := _INCLUDE.fullmatch(line)) and "://" not in line:
                pending.append(path.parent / os.path.expandvars(included[1].strip("\"'")))
    return found


def parse(line: str) -> Requirement | None:
    """Return the line's requirement, or None if it is an option, a path or a bare address."""
    try:
        return Requirement(re.split(r"\s--", line)[0])
    except InvalidRequirement:
        return None


def pinned_names(lines: Iterable[str]) -> set[str]:
    requirements = filter(None, map(parse, lines))
    return {
        canonicalize_name(each.name)
        for each in requirements
        if any(part.operator in ("==", "===") and "*" not in part.version for part in each.specifier)
    }
