"""Reads the import statements of the project's own code, and how surely each one runs. None of that code is run."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from imgprobe.declarations import Declarations

# These are for other environments than the job's.
_NOT_THE_JOB = re.compile(
    r"[._].*(?<!__)|tests?|testing|test_\w+|\w+_tests?|conftest|docs?|examples?|samples?|demos?|notebooks?|tutorials?"
    r"|bench(marks?)?|scripts?|tools|build|dist|setup|noxfile|hatch_build|fabfile|3rdparty|third_?party|_?vendor(ed)?"
    r"|legacy|deprecated|archive|old"
)
_ENTRY_NAMES = ("train.py", "pretrain.py", "finetune.py", "main.py", "__main__.py")
_HAS_OWN_ENVIRONMENT = re.compile(rb"^# /// script\s*$", re.MULTILINE)
_CHANGES_THE_PATH = re.compile(rb"\bsys\.path\b|\bsite\.addsitedir\b")
_REPLACES_MODULES = re.compile(rb"\bsys\.(modules(\[.*\] *=|\.setdefault|\.update)|meta_path\b)")


class Certainty(IntEnum):
    GUARDED = 0
    """It is under an `if`, or where its error is caught."""
    POSSIBLE = 1
    """It is in a function, which may never be called."""
    OWN = 2
    """It runs whenever its module is imported."""
    ENTRY = 3
    """It runs whenever a job starts."""


@dataclass(frozen=True)
class Statement:
    file: Path
    line: int
    module: str
    """A relative one begins with dots."""
    name: str
    """What `from` takes from the module. It is empty for a plain `import`."""
    certainty: Certainty

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def text(self) -> str:
        return f"from {self.module} import {self.name}" if self.name else f"import {self.module}"


@dataclass
class _File:
    foreign: list[Statement] = field(default_factory=list)
    own: list[tuple[Path, Certainty]] = field(default_factory=list)
    """The project's files that it imports."""


class ProjectCode:
    def __init__(self, declared: Declarations, command_words: Sequence[str] = ()) -> None:
        self._declared = declared
        self._folders = [Path(folder) for folder in declared.sources if os.path.isdir(folder)]
        # An editable install has put its folder on the path.
        editable = [Path(each) for each in sys.path if self._is_own(Path(each))]
        self._roots = list(dict.fromkeys([*self._folders, *(each / "src" for each in self._folders), *editable]))
        self._files: dict[Path, _File] = {}
        self._named = list(self._named_by(command_words))
        self.changes_the_path = any("PYTHONPATH" in word for word in command_words)
        """A module that is absent may be found all the same. This is known once the statements are read."""

    @cached_property
    def statements(self) -> list[Statement]:
        """What the project imports from elsewhere, with the surest statements first."""
        found = [file for root in self._roots for file in self._walk(root, in_package=False)]
        pending = [*self._named, *found]
        for path in pending:
            if path not in self._files:
                self._files[path] = self._read(path)
                pending += [other for other, _ in self._files[path].own]

        # A module that the project imports is as sure as that import. One that it does not may be run or named.
        imported = {other for path, file in self._files.items() for other, _ in file.own if not _holds(other, path)}
        reach = [(path, Certainty.OWN) for path in found if self._is_top_package(path) or _is_free(path, imported)]
        reach += [(path, Certainty.ENTRY) for path in (*self._named, *filter(self._is_entry, found))]
        sure: dict[Path, Certainty] = {}
        # A module that nothing imports, within a package that something does, is as sure as that package.
        for path in found:
            if path not in imported and not _is_free(path, imported):
                package = next(init for x in path.parents if (init := x / "__init__.py") in imported)
                self._files[package].own.append((path, Certainty.OWN))
        for path, certainty in reach:
            if path not in sure or certainty > sure[path]:
                sure[path] = certainty
                reach += [(other, min(certainty, own)) for other, own in self._files[path].own]
        weighed = (
            replace(x, certainty=min(sure[path], x.certainty)) for path in sure for x in self._files[path].foreign
        )
        return sorted((x for x in weighed if x.certainty), key=lambda x: (-x.certainty, x.file, x.line))

    def uses(self, module: str) -> bool:
        return any(f"{each.module}.{each.name}.".startswith(f"{module}.") for each in self.statements)

    def has_folder(self, name: str) -> bool:
        return any(os.path.isdir(root / name) for root in self._roots)

    def place(self, statement: Statement) -> str:
        return f"{os.path.relpath(statement.file, self._folders[0])}:{statement.line}"

    def _is_own(self, path: Path) -> bool:
        inner = [path.relative_to(folder).parts for folder in self._folders if path.is_relative_to(folder)]
        of_python = path.is_relative_to(sys.prefix) or path.is_relative_to(Path(os.__file__).parent)
        return bool(inner) and not of_python and not any(map(_NOT_THE_JOB.fullmatch, inner[0]))

    def _is_top_package(self, path: Path) -> bool:
        return path.name == "__init__.py" and path.parent.parent in self._roots

    def _is_entry(self, path: Path) -> bool:
        return path.name in _ENTRY_NAMES and (path.parent in self._roots or path.parent.parent in self._roots)

    def _walk(self, folder: Path, in_package: bool) -> Iterator[Path]:
        """Gives the scripts at the top, and the modules of the packages. Other folders count only if imported."""
        try:
            entries = sorted(folder.iterdir())
        except OSError:
            return
        for path in entries:
            if _NOT_THE_JOB.fullmatch(path.stem):
                continue
            if path.suffix == ".py":
                yield path
            elif (in_package or folder.name == "src" or os.path.isfile(path / "__init__.py")) and not path.is_symlink():
                yield from self._walk(path, in_package=True)

    def _named_by(self, words: Sequence[str]) -> Iterator[Path]:
        """Gives the scripts and modules that the project's commands run."""
        text = " ".join(words)
        for folder in self._folders:
            scripts = (folder / name for name in re.findall(r"[\w./-]+\.py\b", text))
            yield from (path for path in scripts if os.path.isfile(path) and path.is_relative_to(folder))
        for module in re.findall(r"(?:^|\s)(?:-m|--module)\s+([\w.]+)", text):
            yield from self._resolve(f"{module}.__main__", self._roots) or ()

    def _resolve(self, dotted: str, roots: Iterable[Path]) -> list[Path] | None:
        """Returns the project's files that an import runs, or None if the module is not the project's."""
        parts = dotted.split(".")
        for root in roots:
            files = []
            for depth in range(1, len(parts) + 1):
                path = root.joinpath(*parts[:depth])
                files += [each for each in (path / "__init__.py", Path(f"{path}.py")) if os.path.isfile(each)][:1]
            # A folder of data may have a package's name, as `datasets` and `wandb` often do.
            if files or any(root.glob(f"{parts[0]}.*so")):
                return files
        return None

    def _read(self, path: Path) -> _File:
        file = _File()
        names = [".".join(path.relative_to(x).with_suffix("").parts) for x in self._roots if path.is_relative_to(x)]
        try:
            source = path.read_bytes()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return file
        if _HAS_OWN_ENVIRONMENT.search(source) or any(map(self._declared.skips, names)):
            return file
        self.changes_the_path |= bool(_CHANGES_THE_PATH.search(source))
        is_script = not os.path.isfile(path.with_name("__init__.py"))
        roots = [path.parent, *self._roots] if is_script or path.name in _ENTRY_NAMES else self._roots
        most = Certainty.POSSIBLE if _REPLACES_MODULES.search(source) else Certainty.ENTRY
        for each in _statements(path, tree.body, most):
            dotted = f"{each.module}.{each.name}".strip(".")
            dots = len(each.module) - len(each.module.lstrip("."))
            own = self._resolve(dotted, path.parents[dots - 1 : dots] if dots else roots)
            file.own += [(other, each.certainty) for other in own or ()]
            if own is None and not dots and not self._declared.skips(dotted):
                file.foreign.append(each)
        return file


def _holds(module: Path, other: Path) -> bool:
    """Whether the one is the other, or is the package that the other is in."""
    return module == other or (module.name == "__init__.py" and module.parent in other.parents)


def _is_free(module: Path, imported: set[Path]) -> bool:
    """Whether nothing in the project says when it is imported. A package that is imported speaks for its parts."""
    subpackages = (folder / "__init__.py" for folder in module.parents if os.path.isfile(folder.parent / "__init__.py"))
    return module not in imported and imported.isdisjoint(subpackages)


def _statements(file: Path, body: Sequence[ast.AST], certainty: Certainty) -> Iterator[Statement]:
    for node in body:
        if isinstance(node, ast.Import):
            yield from (Statement(file, node.lineno, alias.name, "", certainty) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (Statement(file, node.lineno, module, alias.name, certainty) for alias in node.names)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            most = Certainty.OWN if node.name == "main" else Certainty.POSSIBLE
            yield from _statements(file, node.body, min(certainty, most))
        elif isinstance(node, ast.ClassDef):
            yield from _statements(file, node.body, certainty)
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _statements(file, node.body, min(certainty, Certainty.OWN))
        elif isinstance(node, ast.stmt | ast.ExceptHandler) or type(node).__name__ == "match_case":
            yield from _statements(file, list(ast.iter_child_nodes(node)), Certainty.GUARDED)
            if _may_leave(node):
                certainty = Certainty.GUARDED


def _may_leave(node: ast.AST) -> bool:
    """What follows a check that raises, returns or exits is guarded by that check."""
    inner = list(ast.walk(node))
    calls = (ast.unparse(each.func) for each in inner if isinstance(each, ast.Call))
    leaves = any(isinstance(each, ast.Raise | ast.Return | ast.Assert) for each in inner)
    return leaves or any(re.search(r"exit$|skip$|\brequire", name) for name in calls)
