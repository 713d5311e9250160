"""What imgtool must know of requirements files beside uv's resolution of them: pins, hashes, logins and options."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgtool.config import config_file

_INCLUDE = re.compile(r"(?:-[rc]|--requirements?|--constraints?)[\s=]*(.+)")
_ADDRESS = re.compile(r"(?:https?://|\$\{)[^\s\"']+")
_LOCAL = re.compile(r"^(-e|--editable|[\"']?[./$])|file:|@\s*[./$]|^[\w.-]+/")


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
                requirement = parse(line)
                bare = unquote(re.split(r"[\s?#;]", line)[0].rpartition("/")[2])
                name = canonicalize_name(requirement.name) if requirement else bare
                allowed.setdefault(name, set()).update((each.lower(), digest.lower()) for each, digest in found)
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
        for text in re.sub(r"(?m)(^|[ \t])#.*", "", config_file.read_text(path)).replace("\\\n", " ").split("\n"):
            if line := " ".join(text.split()):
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
