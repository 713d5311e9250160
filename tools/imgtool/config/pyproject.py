"""A folder's pyproject.toml as a value, with the settings that uv would use there. The file need not exist."""

import ast
import contextlib
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomlkit
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgtool.config import config_file
from imgtool.config.schema import VenvConfig

NAME = "pyproject.toml"
SETUP_FILES = ("setup.py", "setup.cfg")
Table = Mapping[str, Any]

# Only a project's own pyproject.toml can have these.
_OF_THE_PROJECT = {"workspace", "sources", "managed", "package", "conflicts", "environments", "required-environments"}
_OF_THE_PROJECT |= {"default-groups", "dependency-groups", "dev-dependencies", "build-backend"}
# `uv lock` reads these from pyproject.toml even beside a uv.toml.
_OF_THE_LOCK = {"override-dependencies", "exclude-dependencies", "constraint-dependencies"}


def read(folder: Path) -> "Pyproject":
    return Pyproject(folder, config_file.read_toml(folder / NAME))


def names(written: Iterable[str]) -> set[str]:
    """Return the names of packages, extras or groups in the form in which they are compared."""
    return set(map(canonicalize_name, written))


@dataclass(frozen=True, eq=False)
class Pyproject:
    folder: Path
    tables: Table

    @property
    def path(self) -> Path:
        return self.folder / NAME

    @property
    def text(self) -> str:
        return config_file.read_text(self.path) if self.path.is_file() else ""

    def table(self, *keys: str) -> Table:
        found = self.tables
        for key in keys:
            found = found.get(key, {})
        return found

    @property
    def project(self) -> Table:
        return self.table("project")

    @property
    def uv(self) -> Table:
        """This is [tool.uv] as written. `uv_settings` is what uv obeys."""
        return self.table("tool", "uv")

    @property
    def name(self) -> str:
        return canonicalize_name(self.project.get("name", ""))

    @property
    def is_imgtool(self) -> bool:
        return self.name == "gpu-imgtool"

    @property
    def dependencies(self) -> Sequence[str]:
        return list(self.project.get("dependencies", ()))

    @property
    def extras(self) -> dict[str, list[str]]:
        return {canonicalize_name(name): each for name, each in self.table("project", "optional-dependencies").items()}

    @property
    def extra_names(self) -> list[str]:
        """A setup.py is read and not run, so this has only the names that it spells out."""
        names = list(self.extras)
        with contextlib.suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(self.setup_files.get("setup.py", ""))):
                if isinstance(node, ast.keyword | ast.Assign):
                    target = node.arg or "" if isinstance(node, ast.keyword) else ast.unparse(node.targets[0])
                    if found := re.fullmatch(r"\w*extra\w*(?:\['(.+)'\])?", target, re.IGNORECASE):
                        keys = node.value.keys if isinstance(node.value, ast.Dict) else []
                        names += [found[1]] if found[1] else [str(x.value) for x in keys if isinstance(x, ast.Constant)]
        return list(dict.fromkeys(names))

    @property
    def groups(self) -> dict[str, list[Any]]:
        return {canonicalize_name(name): each for name, each in self.table("dependency-groups").items()}

    @property
    def group_names(self) -> list[str]:
        return list(dict.fromkeys([*self.groups, *(["dev"] if self.uv.get("dev-dependencies") else [])]))

    @property
    def default_groups(self) -> list[str]:
        chosen = self.uv.get("default-groups", ["dev"])
        if isinstance(chosen, str):
            return self.group_names
        return [each for each in chosen if canonicalize_name(each) in self.group_names]

    def groups_of(self, venv: VenvConfig, with_defaults: bool) -> set[str]:
        """Unlike `default_groups`, this may have dev though the project has no such group."""
        named = venv.groups
        if named is None:
            named = self.uv.get("default-groups", ["dev"]) if with_defaults else []
        every = venv.all_groups or isinstance(named, str)
        return names(self.group_names if every else named) - names(venv.exclude_groups)

    @property
    def requirements(self) -> list[str]:
        """Return those of the project, of its extras and of its dependency groups."""
        lists = [self.dependencies, *self.extras.values(), *self.groups.values(), self.uv.get("dev-dependencies", ())]
        return [each for entries in lists for each in entries if isinstance(each, str)]

    def is_dynamic(self, *keys: str) -> bool:
        """Return whether only the build backend knows one of these keys of [project]."""
        return not self.project or any(key in self.project.get("dynamic", ()) for key in keys)

    @cached_property
    def setup_files(self) -> dict[str, str]:
        """Return the text of setup.py and setup.cfg, where they exist."""
        paths = filter(Path.is_file, (self.folder / name for name in SETUP_FILES))
        return {path.name: config_file.read_text(path, "replace") for path in paths}

    @property
    def declares_package(self) -> bool:
        setup = self.setup_files
        return "project" in self.tables or "setup.py" in setup or "install_requires" in setup.get("setup.cfg", "")

    @cached_property
    def members(self) -> list[Path]:
        """Return the folders of the workspace's members, apart from its root."""

        def matching(key: str) -> set[Path]:
            patterns = [x for x in self.uv.get("workspace", {}).get(key, ()) if x and not Path(x).is_absolute()]
            return {path.parent for pattern in patterns for path in self.folder.glob(f"{pattern}/{NAME}")}

        return sorted(matching("members") - matching("exclude") - {self.folder})

    @cached_property
    def settings_file(self) -> Path:
        """Return the nearest uv.toml or pyproject.toml with [tool.uv], from this folder upwards, as uv looks for it."""
        for folder in (self.folder.resolve(), *self.folder.resolve().parents):
            with contextlib.suppress(BadInput, PermissionError):  # uv passes over what it cannot read.
                if (folder / "uv.toml").is_file():
                    return folder / "uv.toml"
                if read(folder).uv:
                    return folder / NAME
        return self.path

    @cached_property
    def uv_settings(self) -> Table:
        """A uv.toml takes the place of [tool.uv], and is not merged with it."""
        path = self.settings_file
        found = read(path.parent).uv if path.name == NAME else config_file.read_toml(path)
        if path.parent.resolve() != self.folder.resolve():
            found = {key: value for key, value in found.items() if key not in _OF_THE_PROJECT}
        return {**{key: value for key, value in self.uv.items() if key in _OF_THE_PROJECT | _OF_THE_LOCK}, **found}

    def settings_with(self, key: str, more: Sequence[object]) -> str:
        """Return a text for `settings_file` with more entries in a list for which uv has no flag."""
        document = copy.deepcopy(dict(config_file.read_toml(self.settings_file)))
        table = document if self.settings_file.name != NAME else document.setdefault("tool", {}).setdefault("uv", {})
        table[key] = [*table.get(key, ()), *more]
        return tomlkit.dumps(document)

    def uv_setting(self, key: str, package: str) -> Any:
        """Return the package's entry in one of the tables of uv's settings, or None."""
        entries = self.uv_settings.get(key, {}).items()
        return next((value for name, value in entries if canonicalize_name(name) == package), None)

    def uv_requirements(self, *keys: str) -> list[str]:
        """Return the entries of lists in uv's settings. One that is for a single package's dependencies is a table."""
        entries = (entry for key in keys for entry in self.uv_settings.get(key, ()))
        return [each for x in entries for each in (x.get("dependencies", ()) if isinstance(x, dict) else [x])]
