"""Reads the CUDA sources that an installed package ships, to learn which headers they need from elsewhere."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterator, Set
from importlib import metadata
from pathlib import Path

_C_FILES = (".cu", ".cuh", ".h", ".hpp", ".inl", ".inc")
# A .cu file below one of these came along with something else, and the package does not build it.
_NOT_BUILT = re.compile(
    r"(^|/)(tests?|testing|examples?|samples?|docs?|tools|benchmarks?|3rdparty|third_?party|cutlass|cccl|torchgen)/"
)
_STARTS_A_BUILD = re.compile(rb"""["'/]nvcc["' ]|\bload_inline\(|tvm_ffi\.cpp|cpp_extension(\.| import [^\n]*)load\b""")
# Includes stand at the top of a file, and generated kernels can run to megabytes.
_HEAD_BYTES = 16384
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DIRECTIVE = re.compile(r"\n[ \t]*#[ \t]*(\w+)[ \t]*([^\n]*)")
_ROCM_TEST = re.compile(r"(!?)\s*(?:defined)?[\s(]*(?:__HIP\w*|USE_ROCM)[\s)]*")


class ShippedSources:
    def __init__(self, name: str, site: Path, files: list[str]) -> None:
        self.name = name
        self.site = site
        self.sources = [file for file in files if file.endswith(".cu") and not _NOT_BUILT.search(file)]
        self.has_native_code = any(file.endswith(".so") for file in files)
        self._scripts = [file for file in files if file.endswith(".py") and not _NOT_BUILT.search(file)]
        self._by_name: dict[str, list[str]] = {}
        for file in files:
            if file.endswith(_C_FILES):
                self._by_name.setdefault(os.path.basename(file), []).append(file)

    def builds_at_run_time(self) -> bool:
        """Whether its Python code starts nvcc. Many wheels ship the sources of a library that is already built."""
        scripts = (script for script in self._scripts if os.path.basename(script) != "setup.py")
        return any(_STARTS_A_BUILD.search(self._read(script)) for script in scripts)

    def sources_needing(self, headers: Set[str]) -> dict[str, list[str]]:
        """For each of the headers, the sources that include it, directly or through the package's own headers."""
        included_by: dict[str, set[str]] = {}
        seen = set(self.sources)
        pending = list(self.sources)
        while pending:
            file = pending.pop()
            for name in certain_includes(self._read(file, _HEAD_BYTES).decode(errors="replace")):
                own = self._own_file(name, file)
                included_by.setdefault(own or name, set()).add(file)
                if own and own not in seen:
                    seen.add(own)
                    pending.append(own)

        needing = {}
        for header in sorted(headers & included_by.keys()):
            reached: set[str] = set()
            pending = [header]
            while pending:
                new = included_by.get(pending.pop(), set()) - reached
                reached |= new
                pending += new
            needing[header] = sorted(reached.intersection(self.sources))
        return needing

    def _own_file(self, name: str, includer: str) -> str | None:
        """The build's include folders are not known, so the package's nearest file of that name is taken."""
        namesakes = self._by_name.get(os.path.basename(name))
        if not namesakes:
            return None
        beside = os.path.normpath(os.path.join(os.path.dirname(includer), name))
        if beside in namesakes:
            return beside
        matching = (file for file in namesakes if file.endswith(f"/{name}"))
        return max(matching, key=lambda file: len(os.path.commonpath([file, includer])), default=None)

    def _read(self, file: str, size: int = -1) -> bytes:
        try:
            with open(self.site / file, "rb") as opened:
                return opened.read(size)
        except OSError:
            return b""


def packages() -> Iterator[ShippedSources]:
    """This Python's packages that ship CUDA sources of their own."""
    seen = set()
    for distribution in metadata.distributions():
        record = distribution.read_text("RECORD") or ""
        if ".cu," not in record:
            continue
        name = re.sub(r"[_.]+", "-", distribution.name or "an unnamed package").lower()
        files = [row[0] for row in csv.reader(record.splitlines()) if row]
        package = ShippedSources(name, Path(str(distribution.locate_file(""))), files)
        if package.sources and name not in seen:
            seen.add(name)
            yield package


def certain_includes(text: str) -> Iterator[str]:
    """What a file includes in every build for CUDA. An include under a condition that may be false is left out."""
    directives = _DIRECTIVE.findall("\n" + _COMMENT.sub("", text))
    # Whether each open condition is true, with None where that is not known.
    conditions: list[bool | None] = []
    for index, (word, rest) in enumerate(directives):
        if word in ("if", "ifdef", "ifndef"):
            following = [(each, words.split()[:1]) for each, words in directives[index + 1 : index + 2]]
            is_guard = index <= 1 and word == "ifndef" and following == [("define", rest.split())]
            conditions.append(True if is_guard else _truth(word, rest))
        elif word == "else" and conditions:
            conditions[-1] = None if conditions[-1] is None else not conditions[-1]
        elif word == "elif" and conditions:
            conditions[-1] = None
        elif word == "endif" and conditions:
            conditions.pop()
        elif word == "include" and all(conditions) and (name := re.match(r'[<"]([^>"]+)', rest)):
            yield name[1]


def _truth(word: str, condition: str) -> bool | None:
    """Only tests for ROCm are known: its macros are never defined in a build for CUDA."""
    test = _ROCM_TEST.fullmatch(condition)
    if not test:
        return None
    return word == "ifndef" or test[1] == "!"
