"""Reads from a package's Python sources whether it loads one of its libraries. Nothing is run."""

from __future__ import annotations

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator
from enum import IntEnum

from imgprobe.audit import known_libraries
from imgprobe.audit.survey import Library, Owner, Survey

# What torch's extension template calls a package's main library.
_MAIN_NAME = re.compile(r"(lib)?_?C(_stable\w*)?")
_MODULE_FILE = re.compile(r"\.(cpython-[\w-]+|abi3)\.so$")


class Usage(IntEnum):
    UNNAMED = 0
    """Nothing in its package names it."""
    CONDITIONAL = 1
    """It is named only in a `try`, an `if`, a function or a string."""
    REQUIRED = 2


class UsageReader:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._known: dict[str, Usage] = {}

    def of(self, library: Library) -> Usage:
        if library.path not in self._known:
            # Libraries may need each other in a ring.
            self._known[library.path] = Usage.UNNAMED
            self._known[library.path] = self._read(library)
        return self._known[library.path]

    def is_main(self, library: Library) -> bool:
        """Packages often guard the import of their main library, and are useless without it all the same."""
        if not library.owner or library.owner.built_here:
            return True
        if _needs_all_its_libraries(library.owner):
            return not self.is_side_module(library)
        return _has_main_name(library)

    def is_side_module(self, library: Library) -> bool:
        """Even torch and NVIDIA's wheels may have an extension module, beside their main one, for an opt-in feature."""
        owner = library.owner
        if not owner or not _needs_all_its_libraries(owner):
            return False
        if not _MODULE_FILE.search(library.path) or _has_main_name(library):
            return False
        has_main = any(other.owner == owner and _has_main_name(other) for other in self._survey.libraries)
        return has_main and self.of(library) is Usage.CONDITIONAL

    def _read(self, library: Library) -> Usage:
        if not library.owner or posixpath.dirname(library.path) in self._survey.sites:
            return Usage.REQUIRED
        found = self._in_sources(library.owner, _stem(library))
        names = {posixpath.basename(library.path), library.binary.linkage and library.binary.linkage.soname}
        for other in self._survey.libraries:
            if other.binary.linkage and not names.isdisjoint(other.binary.linkage.needed):
                found = max(found, self.of(other) if other.owner == library.owner else Usage.REQUIRED)
        return found

    def _in_sources(self, owner: Owner, stem: str) -> Usage:
        word = re.compile(rb"(?<![A-Za-z0-9])" + re.escape(stem.removeprefix("lib").encode()) + rb"(?![A-Za-z0-9])")
        found = Usage.UNNAMED
        for _, source in self._survey.sources(owner):
            if stem.encode() in source or word.search(source):
                if any(stem in name.split(".") for name in imported_names(source, unconditional=True)):
                    return Usage.REQUIRED
                found = Usage.CONDITIONAL
        return found


def _needs_all_its_libraries(owner: Owner) -> bool:
    return owner.name in known_libraries.STRICT or owner.name.startswith("nvidia-")


def _has_main_name(library: Library) -> bool:
    stem = _stem(library)
    package = library.owner.name.replace("-", "_") if library.owner else None
    return bool(_MAIN_NAME.fullmatch(stem)) or stem.removeprefix("lib").strip("_") == package


def _stem(library: Library) -> str:
    return posixpath.basename(library.path).partition(".")[0]


def imported_names(source: bytes, unconditional: bool = False) -> Iterator[str]:
    """The dotted names that a module imports. A relative one begins with a dot."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in tree.body if unconditional else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)
