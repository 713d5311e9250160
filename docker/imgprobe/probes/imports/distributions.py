"""The packages that this Python has installed: what each requires, and which modules it provides."""

from __future__ import annotations

import csv
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib import machinery, metadata
from pathlib import Path

from imgprobe import requirements
from imgprobe.audit.known_libraries import STRAY_MODULE
from imgprobe.requirements import Requirement, normal_name

_NATIVE = re.compile(r"\.so[.0-9]*$")
# `google.cloud.storage` is a package within two namespaces.
_DEEPEST_NAMESPACE = 3


class Distribution:
    def __init__(self, found: metadata.Distribution) -> None:
        self._found = found
        self.name = normal_name(found.metadata["Name"] or "")
        self.version = found.version or ""
        self.requires = list(filter(None, map(requirements.parse, found.requires or ())))
        self.site = os.path.abspath(str(found.locate_file("")))

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def files(self) -> list[str]:
        rows = csv.reader((self._found.read_text("RECORD") or "").splitlines())
        return [row[0] for row in rows if row and not row[0].endswith(".pyc")]

    @property
    def has_native_code(self) -> bool:
        return any(_NATIVE.search(file) for file in self.files)

    @property
    def is_editable(self) -> bool:
        return '"editable"' in (self._found.read_text("direct_url.json") or "")

    @property
    def script_modules(self) -> list[str]:
        """The modules that its console scripts start."""
        return [each.module for each in self._found.entry_points if each.group == "console_scripts"]

    @cached_property
    def modules(self) -> list[str]:
        """What a user would import. Wheels also carry tests, build scripts and private helpers."""
        provided = sorted({*self._recorded_modules(), *self._editable_modules()})
        if not provided and not self.files:
            provided = (self._found.read_text("top_level.txt") or "").split()
        named = [module for module in provided if normal_name(module) == self.name]
        others = [module for module in provided if not any(map(STRAY_MODULE.fullmatch, module.split(".")))]
        public = [module for module in others if not module.rpartition(".")[2].startswith("_")]
        if self._found.read_text("direct_url.json"):
            # A team's own package often has several top-level packages, and each matters.
            return sorted({*named, *(module for module in public if not named or self._is_package(module))})
        # flashinfer-python provides `flashinfer`, beside whatever it has vendored.
        similar = [module for module in public if f"-{normal_name(module)}-" in f"-{self.name}-"]
        return named or similar or public or others

    def _is_package(self, module: str) -> bool:
        return any(os.path.isdir(os.path.join(folder, *module.split("."))) for folder in sys.path)

    def _recorded_modules(self) -> Iterator[str]:
        # A .pth file may put a folder within the site on the path, and then its files are named from there.
        inner = [os.path.relpath(folder, self.site) + "/" for folder in sys.path if folder.startswith(self.site + "/")]
        starts = set()
        for file in self.files:
            if file.endswith((".py", ".so")):
                prefix = next((folder for folder in inner if file.startswith(folder)), "")
                starts.add((prefix, *file.removeprefix(prefix).split("/")[:_DEEPEST_NAMESPACE]))
        for prefix, *parts in starts:
            if module := _module_at(Path(self.site, prefix), parts):
                yield module

    def _editable_modules(self) -> Iterator[str]:
        if not self.is_editable:
            return
        for file in self.files:
            if file.startswith("__editable__") and file.endswith("_finder.py"):
                yield from (self._found.read_text("top_level.txt") or "").split()
            elif file.endswith(".pth"):
                for line in Path(self.site, file).read_text(errors="replace").splitlines():
                    if os.path.isabs(line):
                        yield from self._modules_in(Path(line))

    def _modules_in(self, folder: Path) -> Iterator[str]:
        """A project's folder also has scripts, which must not be run, so a lone file counts only by its name."""
        own = self.name.replace("-", "_")
        yield from (path.parent.name for path in folder.glob("*/__init__.py") if path.parent.name.isidentifier())
        for module in (own, own.replace("_", ".", 1)):
            path = folder.joinpath(*module.split("."))
            if path.is_dir() or path.with_suffix(".py").is_file():
                yield module


def _module_at(folder: Path, parts: list[str]) -> str | None:
    """The outermost real package or module on the way to a file."""
    for depth, part in enumerate(parts):
        name, dot, suffix = part.partition(".")
        if not name.isidentifier() or name.startswith("__"):
            return None
        if dot:
            is_library = suffix == "so" and name.startswith("lib")
            importable = dot + suffix in machinery.all_suffixes() and not is_library
            # Loose files in a folder that is no package are as often scripts or plugins as modules.
            if not importable or (depth and suffix == "so"):
                return None
            return name if depth == 0 else ".".join(parts[:depth])
        if os.path.lexists(folder.joinpath(*parts[: depth + 1], "__init__.py")):
            return ".".join(parts[: depth + 1])
    return None


class DependencyGraph:
    def __init__(self, distributions: Iterable[Distribution]) -> None:
        self.packages: dict[str, Distribution] = {}
        for distribution in distributions:
            # The first on the path is the one that is imported.
            if distribution.name:
                self.packages.setdefault(distribution.name, distribution)
        self.packages = dict(sorted(self.packages.items()))
        self.requires: dict[str, list[Requirement]] = {name: [] for name in self.packages}
        """What applies here, with the extras that installed packages ask of each other."""
        self._add_requirements()

    @classmethod
    def of_this_python(cls) -> DependencyGraph:
        readable = (
            each for each in metadata.distributions() if each.read_text("METADATA") or each.read_text("PKG-INFO")
        )
        return cls(map(Distribution, readable))

    def _add_requirements(self) -> None:
        pending = [(name, "") for name in self.packages]
        for name, extra in pending:
            for requirement in self.packages[name].requires:
                if requirement not in self.requires[name] and requirement.applies(extra):
                    self.requires[name].append(requirement)
                    if requirement.name in self.packages:
                        pending += [(requirement.name, each) for each in requirement.extras]

    def dependencies(self, name: str) -> list[str]:
        return [each.name for each in self.requires[name] if each.name in self.packages and each.name != name]

    def closure(self, names: Iterable[str]) -> set[str]:
        reached: set[str] = set()
        pending = list(names)
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                pending += self.dependencies(name)
        return reached

    def direct(self, declared: Iterable[str] | None) -> set[str]:
        """What the project uses itself. With no project, that is what nothing else requires."""
        if declared is None:
            required = {dependency for name in self.packages for dependency in self.dependencies(name)}
            names = self.packages.keys() - required
            # Packages may require each other in a ring that nothing outside it requires.
            ringed = {name: self.closure([name]) for name in self.packages.keys() - self.closure(names)}
            names |= {x for x in ringed if all(other in ringed[x] for other in ringed if x in ringed[other])}
        else:
            names = self.packages.keys() & set(declared)
        # A package with no code of its own stands for those that it brings in.
        pending = list(names)
        for name in pending:
            if not self.packages[name].modules and not self.packages[name].has_native_code:
                pending += [dependency for dependency in self.dependencies(name) if dependency not in pending]
        return set(pending)
