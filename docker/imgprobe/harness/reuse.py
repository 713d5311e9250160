"""Lets a build's verification take over the results of the last one, as far as nothing that they read has changed.

imgtool offers earlier results only if the image is the same apart from its small packages and the project's files. Each
result is kept with what its processes looked for, which imgtool_reads.py logs, and with a digest of those things.

While a verification runs, the results are files in a folder, so that a probe's own process can recall and keep them.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import hashlib
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgprobe.findings import Finding
from imgprobe.requirements import normal_name

LOG_NAME = "kept-results.log"
"""The results go back to imgtool as the log of this name."""
READS = "IMGPROBE_READS"
_FOLDER = "IMGPROBE_RESULTS"

_LIBRARY = re.compile(r"(^|/)lib[^/]*\.(so[.\d]*|a)$")
# A compiler, the loader, a shell or Python's start-up may read these files of a package, and nothing logs that.
_UNLOGGED = re.compile(
    rf"{_LIBRARY.pattern}|^\.\./|(^|/)(bin|include)/|\.(pth|h|hpp|cuh|cu|inl)$|-info/entry_points\.txt$"
)
_ANY_STEP = "any step"
_PROJECTS_NAMES = "the names and modes of the project's files"
_ONLY_FOR_PYTHON = re.compile(r"PYTHONPATH|VIRTUAL_ENV|(OLD)?PWD|UV_\w+")


@dataclass(frozen=True)
class Changeable:
    """The parts of the image that may differ from those of the image which gave the earlier results."""

    sites: Mapping[str, Mapping[str, str]]
    """For each site-packages folder, this maps those packages to their wheels' hashes, which may be empty."""
    folders: Sequence[str]
    """These have the project's files."""
    earlier: str
    """This file has the earlier results."""


def is_on() -> bool:
    return _FOLDER in os.environ


def recall(key: object) -> Any:
    """Return the result that was kept under this key, or None."""
    if not is_on() or not (path := _path_of(key)).with_suffix(".earlier").exists():
        return None
    path.with_suffix(".used").touch()
    return json.loads(path.with_suffix(".earlier").read_bytes())["result"]


def new_log() -> str:
    """Return a value for the variable READS. It is empty if nothing is being kept."""
    if not is_on():
        return ""
    with tempfile.NamedTemporaryFile(dir=os.environ[_FOLDER], suffix=".reads", delete=False) as file:
        return file.name


@contextlib.contextmanager
def logging_reads() -> Iterator[str]:
    """Give the reads of this process and its new children a log of their own, during the block."""
    log, before = new_log(), os.environ.get(READS, "")
    if log:
        os.environ[READS] = log
    try:
        yield log
    finally:
        if log:
            os.environ[READS] = before


def keep(key: object, result: object, logs: Sequence[str]) -> None:
    """An empty log means a Python that does not log, so nothing is known of what it read."""
    if is_on() and all(map(os.path.getsize, logs)):
        _path_of(key).with_suffix(".new").write_text(json.dumps({"result": result, "logs": logs}))


def keep_walk(key: object, result: object, paths: Iterable[str]) -> None:
    """Keep the result of a walk that saw every name in the image, and looked more closely at only these paths."""
    if log := new_log():
        Path(log).write_bytes(os.fsencode("".join(["walk /\0", *(f"file {path}\0" for path in paths)])))
        keep(key, result, [log])


def as_reused(kept: Iterable[Mapping[str, Any]]) -> list[Finding]:
    return [Finding(**{**each, "evidence": {**each["evidence"], "reused": True}}) for each in kept]


def _path_of(key: object) -> Path:
    return Path(os.environ[_FOLDER], f"{_digest(key):064x}")


class LoggedVersions(Mapping[str, str]):
    """A venv's packages, as a probe is given them. Asking for one counts as reading it."""

    def __init__(self, versions: Mapping[str, str]) -> None:
        self._versions = versions

    def __getitem__(self, name: str) -> str:
        sys.audit("imgprobe.package", name)
        return self._versions[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._versions if name in self)

    def __len__(self) -> int:
        return len(self._versions)


class Memory:
    """Offers the earlier results that still stand, and gathers those of this verification."""

    def __init__(self, changeable: Changeable, folder: Path) -> None:
        self._folder, self._contents = folder, _Contents(changeable)
        for name, entry in json.loads(Path(changeable.earlier).read_bytes()).items():
            if self._contents.digest(entry["reads"]) == entry["digest"]:
                (folder / f"{name}.earlier").write_text(json.dumps(entry))
        os.environ[_FOLDER] = str(folder)

    def close(self) -> str:
        """Return the text for the next verification's `earlier`."""
        del os.environ[_FOLDER]
        entries = {x.stem: json.loads(x.with_suffix(".earlier").read_bytes()) for x in self._folder.glob("*.used")}
        for path in self._folder.glob("*.new"):
            new = json.loads(path.read_bytes())
            lines = {line for log in new["logs"] for line in os.fsdecode(Path(log).read_bytes()).split("\0")}
            reads = self._contents.relevant(lines)
            entries[path.stem] = {"result": new["result"], "reads": reads, "digest": self._contents.digest(reads)}
        return json.dumps(entries)


class _Contents:
    """Gives a digest to each thing that can be read and may change.

    A thing is a package's metadata, a top-level name in site-packages, or a path of the project. A path stands for all
    below it, and `a/b` also for `a/b.py`. Its digest is the sum of those of its files, and 0 if it is absent.
    """

    def __init__(self, changeable: Changeable) -> None:
        self._sites, self._folders = list(changeable.sites), changeable.folders
        self._sums: Counter[str] = Counter()
        # The logs have most of their paths in common.
        self._real = functools.cache(os.path.realpath)
        self._installed: dict[str, set[str]] = {}
        for site, packages in changeable.sites.items():
            self._add_site(Path(site), packages)
        venvs = {str(Path(site).parents[2]) for site in self._sites}
        for folder in self._folders:
            self._add_project(folder, venvs)
        # Any program may follow a variable such as PATH or CPATH into the project.
        values = (value for name, value in os.environ.items() if not _ONLY_FOR_PYTHON.fullmatch(name))
        self._always = [_ANY_STEP, *(os.path.realpath(x) for each in values for x in re.findall(r"/[^:;,\s]*", each))]

    def relevant(self, lines: Iterable[str]) -> dict[str, list[str]]:
        """Reduce a log to its modules, the folders that they were looked for in, and the other things that it read."""
        logged = {kind: set[str]() for kind in ("module", "folder", "file", "package", "walk", "")}
        for line in lines:
            kind, _, text = line.partition(" ")
            logged[kind].add(text)
        things = {f"package {normal_name(name)}" for name in logged["package"]}
        things.update(filter(None, (self._thing_at(self._real(path)) for path in logged["file"])))
        if logged["walk"]:
            things.update([_PROJECTS_NAMES, *self._sites])
        # What has read every package would also read a new one.
        things.update([site for site, installed in self._installed.items() if installed <= things])
        folders = filter(self._thing_at, map(self._real, logged["folder"]))
        return {"modules": sorted(logged["module"]), "folders": sorted(folders), "things": sorted(things)}

    def digest(self, reads: Mapping[str, Sequence[str]]) -> str:
        modules = (self._thing_at(f"{folder}/{name}") for folder in reads["folders"] for name in reads["modules"])
        things = self._sums.keys() & {*self._always, *reads["things"], *modules}
        return f"{_digest({thing: self._sums[thing] for thing in things}):064x}"

    def _thing_at(self, path: str) -> str:
        for site in self._sites:
            if path == site:
                return site
            if path.startswith(f"{site}/"):
                top, _, below = path.removeprefix(f"{site}/").partition("/")
                if top.endswith(".dist-info"):
                    return _ANY_STEP if below == "entry_points.txt" else f"package {_package_in(top)}"
                # Reading a module's bytecode follows looking for its name. Every Python reads the .pth files.
                return _ANY_STEP if top == "__pycache__" or top.endswith(".pth") else f"{site}/{top.partition('.')[0]}"
        return path if any(f"{path}/".startswith(f"{folder}/") for folder in self._folders) else ""

    def _add_site(self, site: Path, packages: Mapping[str, str]) -> None:
        self._installed[str(site)] = set()
        for metadata in site.glob("*.dist-info"):
            name = _package_in(metadata.name)
            self._installed[str(site)].add(f"package {name}")
            self._sums[str(site)] += _digest(name)
            if name not in packages:
                continue
            with (metadata / "RECORD").open(encoding="utf-8", errors="surrogateescape", newline="") as record:
                files = [row[0] for row in csv.reader(record) if row and "__pycache__" not in row[0]]
            whole = _digest(packages[name] or [_of_file(site / each) for each in sorted(files)])
            for thing in {self._thing_at(f"{site}/{each}") for each in files if not each.startswith("../")} - {
                _ANY_STEP
            }:
                self._sums[thing] += whole
                self._sums[str(site)] += _digest([name, thing])
            for each in filter(_UNLOGGED.search, files):
                self._sums[_ANY_STEP] += _digest([each.removeprefix(metadata.name), _of_file(site / each)])

    def _add_project(self, folder: str, venvs: set[str]) -> None:
        for parent, folders, files in os.walk(folder):
            folders[:] = [name for name in folders if os.path.join(parent, name) not in venvs]
            above = [str(each) for each in (Path(parent), *Path(parent).parents) if each.is_relative_to(folder)]
            for name in (*folders, *files):
                path = os.path.join(parent, name)
                things = {path, os.path.join(parent, name.partition(".")[0] or name), *above}
                if _LIBRARY.search(path) or re.search(r"\.(dist|egg)-info(/|$)", path):
                    things.add(_ANY_STEP)
                kind, content = _of_file(Path(path))
                self._sums.update(dict.fromkeys(things, _digest([path, kind, content])))
                self._sums[_PROJECTS_NAMES] += _digest([path, kind])


def _package_in(metadata_folder: str) -> str:
    return normal_name(metadata_folder.partition("-")[0])


def _of_file(path: Path) -> tuple[object, str]:
    """Return its mode or link, and its content. All that this user cannot read is the same to a probe."""
    if path.is_symlink():
        return os.readlink(path), ""
    digest = hashlib.sha256()
    with contextlib.suppress(OSError), path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return os.path.exists(path) and path.stat().st_mode, digest.hexdigest()


def _digest(value: object) -> int:
    return int(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest(), 16)
