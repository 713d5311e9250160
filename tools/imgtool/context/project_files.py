"""Gathers what a build takes from this machine, with no login left in an index's address."""

import functools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import tomlkit

from imgprobe import masking
from imgprobe.errors import BadInput
from imgprobe.report.grouping import abridged
from imgtool import context, store
from imgtool.access import indexes, logins, placeholders
from imgtool.access.placeholders import Placeholders
from imgtool.config import config_file, pyproject
from imgtool.config.pyproject import Pyproject
from imgtool.context import Item, dockerignore
from imgtool.context.file_tree import FileTree
from imgtool.plan import Plan, SourceBuild
from imgtool.plan.inputs import REBUILD_VARIABLE
from imgtool.plan.sources import in_image
from imgtool.project import Project, git

_PLAIN_BACKENDS = ("hatchling.build", "setuptools.build_meta", "uv_build", "flit_core.buildapi")
# Their settings that run a package's own code, or put its files into an editable wheel.
_RUNS_OR_COPIES = r"backend-path|hooks|cmdclass|ext-modules|force-include|shared-|script-files|data|config-settings"

_NAMES_INDEXES = re.compile(
    r"pyproject\.toml|uv\.(toml|lock)|pylock.*\.toml|pip\.conf|Pipfile(\.lock)?|.*(requirements|constraints).*\.(txt|in)"
)


class ProjectFiles:
    """Folders are named from the project's own, as its lock names them."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._root = project.folder.resolve()
        self._ignore_file = project.config.dockerignore
        self._left_out: dict[str, list[str]] = {}
        self._packages = set(filter(None, project.lock.local_packages.values()))

    @cached_property
    def names(self) -> list[str]:
        """The project's files, links and folders, and those of local packages outside it."""
        outside = {folder for folder in self._packages if folder.startswith("..")}
        withheld = self._withheld()
        is_cleaned = partial(may_name_indexes, project=self._project)
        trees = {"": FileTree(self._root, withheld, self._packages - outside, self._ignore_file, is_cleaned)}
        trees |= {f"{top}/": FileTree(self._root / top, withheld, is_cleaned=is_cleaned) for top in outside}
        self._left_out = {
            "have secrets, or are named for them": [top + x for top, tree in trees.items() for x in tree.secrets],
            "are compiled, and no git repository says that they are the project's": [
                top + x for top, tree in trees.items() for x in tree.compiled
            ],
        }
        return sorted(top + name for top, tree in trees.items() for name in tree.names)

    def about_left_out(self) -> Iterator[str]:
        """Name the files that the user may miss, if the build has asked for the project's files."""
        for reason, names in self._left_out.items():
            if names:
                file = dockerignore.files_of(self._root, self._ignore_file)[-1].name
                yield (
                    f"These files {reason}, so they are left out: {abridged(sorted(names), 50)}. "
                    f"To put one into the image, add a line such as !{min(names)} to {file}."
                )

    def _withheld(self) -> set[str]:
        """Return the paths that no .dockerignore can take back."""
        paths = [
            *(logins.secret_file(self._project.folder, each) for each in self._project.config.secrets.values()),
            *map(os.environ.get, masking.CREDENTIAL_PATHS),
            indexes.netrc_path(),
            store.cache_folder(),
        ]
        return {os.path.realpath(path) for path in paths if path}

    def of_package(self, folder: str) -> list[str]:
        """Return the package's files, without those of packages inside it, whose edits should not rebuild it."""
        inner = [other for other in self._packages if other != folder and _within(other, folder)]
        return [name for name in self.names if _within(name, folder) and not any(_within(name, x) for x in inner)]

    def files(self, plan: Plan) -> dict[str, Item]:
        """Return all that the plan takes from this machine, by its name in the context."""
        files: dict[str, Item] = {}
        if plan.workdir:
            files.update(self._copies(self.names, "project", plan))
            for folder in self._packages & {build.package.folder for build in plan.builds}:
                name = f"project{in_image(plan.home, folder)}/pyproject.toml"
                files[name] = (_with_cache_key(pyproject.read(self._root / folder)), False)
        for build in plan.builds:
            files.update(self._sources(build, plan))
        for stage, part in plan.locks:
            local = (wheel for package in part.packages for wheel in package.wheels if wheel.local)
            files.update({f"locks/{stage}/{wheel.name}": _existing(wheel.local or "") for wheel in local})
        for number, script in enumerate(plan.setup, 1):
            text = config_file.read_text(self._root / script)
            content = text if text.startswith("#!") else f"#!/bin/sh -e\n{text}"
            files[f"setup/{number}/{posixpath.basename(script)}"] = (content.encode(), True)
        return files

    def _copies(self, names: Iterable[str], top: str, plan: Plan) -> Iterator[tuple[str, Item]]:
        # The context mirrors the image's paths, so that none of the user's text has to stand in a COPY.
        to_packages = {*self._packages, *context.folders_of(self._packages)}
        return ((top + in_image(plan.home, name), None if name in to_packages else self._root / name) for name in names)

    def _sources(self, build: SourceBuild, plan: Plan) -> Iterator[tuple[str, Item]]:
        package, top = build.package, f"sources/{build.name}"
        if package.folder:
            names = self.of_package(package.folder)
            # An absent submodule is found as the build begins, so that such a project can still be rendered.
            yield f"{top}{in_image(plan.home, package.folder)}", None
            names_alone = package.editable and _reads_only_file_names(
                pyproject.read(self._root / package.folder), names
            )
            for name, item in self._copies(names, top, plan):
                yield name, (b"", False) if names_alone and _is_module_or_large(name, item) else item
        elif package.git and build.archive and build.archive.local:
            yield f"{top}/source", (git.archive(package.git.url, package.git.commit), False)
        elif build.archive and build.archive.local:
            yield f"{top}/source", _existing(build.archive.local)

    def absent(self, plan: Plan) -> list[str]:
        """Return the local packages that have nothing to build from."""
        folders = sorted({build.package.folder for build in plan.builds if build.package.folder})
        markers = ("pyproject.toml", "setup.py")
        return [f for f in folders if not any(posixpath.normpath(f"{f}/{m}") in self.names for m in markers)]


def _within(name: str, folder: str) -> bool:
    return not name.startswith("..") if folder == "." else name == folder or name.startswith(f"{folder}/")


def _reads_only_file_names(package: Pyproject, names: Sequence[str]) -> bool:
    """Return whether an editable build reads no module's text, and so need not run again when one is edited."""
    system = package.table("build-system")
    of_uv = {key: value for key, value in package.uv.items() if key.startswith(("build-backend", "config-"))}
    settings = str([system, of_uv, *(package.table("tool", name) for name in ("hatch", "setuptools", "flit"))])
    return (
        system.get("build-backend") in _PLAIN_BACKENDS
        and len(system.get("requires", ())) <= 1
        and bool(package.project)
        and not package.project.get("dynamic")
        and not re.search(_RUNS_OR_COPIES, settings)
        and not any(posixpath.basename(name) in ("setup.py", "setup.cfg", "hatch.toml") for name in names)
    )


def _is_module_or_large(name: str, item: Item) -> bool:
    return isinstance(item, Path) and (name.endswith(".py") or item.lstat().st_size > context.LARGE_FILE)


def _with_cache_key(package: Pyproject) -> bytes:
    """Return the image's copy of a local package's pyproject.toml: see REBUILD_VARIABLE."""
    document = tomlkit.parse(package.text)
    settings = document.setdefault("tool", tomlkit.table(is_super_table=True)).setdefault("uv", tomlkit.table())
    settings["cache-keys"] = tomlkit.array(f'[{{ env = "{REBUILD_VARIABLE}" }}]')
    return tomlkit.dumps(document).encode()


def _existing(path: str) -> Path:
    if not os.path.isfile(path):
        raise BadInput(f"The lock names {path}, which does not exist.", "Restore that file, or run `uv lock`.")
    return Path(path).resolve()


def templates(project: Project) -> dict[str, str]:
    if project.config.templates is None:
        return {}
    folder = project.folder / project.config.templates
    if not folder.is_dir():
        raise BadInput(
            f"`templates` names {folder}, which is not a folder.",
            "Create that folder, or remove `templates` from the config.",
        )
    return {path.name: config_file.read_text(path) for path in sorted(folder.glob("*.j2"))}


def may_name_indexes(path: Path, project: Project) -> bool:
    """Return whether a file may name indexes. A requirements file may have any name."""
    in_folder = path.parent.name == "requirements" and path.suffix in (".txt", ".in")
    if in_folder or _NAMES_INDEXES.fullmatch(path.name):
        return True
    return any(path.name == each.name and path.resolve() == each.resolve() for each in _read(project.lock.files))


@functools.cache
def _read(files: tuple[Path, ...]) -> set[Path]:
    return {*files, *(path.resolve() for path in files)}


def without_index_logins(files: Mapping[str, Item], project: Project) -> dict[str, Item]:
    return {
        name: _without_logins(item, project)
        if may_name_indexes(item if isinstance(item, Path) else Path(name), project)
        else item
        for name, item in files.items()
    }


def _without_logins(item: Item, project: Project) -> Item:
    if item is None or (isinstance(item, Path) and (item.is_symlink() or not item.is_file())):
        return item
    content = item.read_bytes() if isinstance(item, Path) else item[0]
    # The file may have tokens of its own, and a uv.lock has the values of the variables that pyproject.toml names.
    own = placeholders.of([config_file.decode(content, "replace")])
    cleaned = indexes.without_logins(content, Placeholders({**project.access.placeholders.values, **own.values}))
    return item if cleaned == content else (cleaned, False)
