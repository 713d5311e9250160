"""One walk over what is audited. Each file is read once, however many names it has."""

from __future__ import annotations

import contextlib
import csv
import json
import lzma
import os
import posixpath
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from imgprobe import requirements
from imgprobe.audit.tree import Tree
from imgprobe.binaries import binary
from imgprobe.binaries.binary import Binary
from imgprobe.binaries.elf import Corrupt
from imgprobe.requirements import normal_name

# imgtool leaves this in the metadata of each package that it builds.
BUILT_MARKER = "imgtool.json"
BAD_ARCHIVE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_LARGEST_SOURCE = 2**22
_SITE = re.compile(r".*?/(?:site|dist)-packages(?=/)")


@dataclass(frozen=True)
class Owner:
    name: str
    version: str = ""
    built_here: bool = False
    has_cuda_sources: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


@dataclass(frozen=True)
class Library:
    path: str
    binary: Binary
    owner: Owner | None

    @property
    def title(self) -> str:
        name = posixpath.basename(self.path)
        return f"{name} of {self.owner}" if self.owner else name


@dataclass
class Site:
    """A folder of installed packages."""

    path: str
    owners: list[Owner] = field(default_factory=list)
    libraries: list[Library] = field(default_factory=list)
    overwritten: dict[tuple[Owner, Owner], dict[str, tuple[str, str]]] = field(default_factory=dict)
    """For two packages, the paths that both install, with the digest that each records."""
    dangling: list[str] = field(default_factory=list)
    link_targets: set[str] = field(default_factory=set)
    """The folders that its links lead into."""

    @property
    def venv(self) -> str:
        return re.sub(r"/lib(64)?/python[^/]*/(site|dist)-packages$", "", self.path) or "/"

    def holds(self, name: str) -> bool:
        return any(owner.name == name for owner in self.owners)


class Survey:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.libraries: list[Library] = []
        self.sites: dict[str, Site] = {}
        self.wheels: list[str] = []
        self.named: set[str] = set()
        """Files that were asked for one by one."""
        self.problems: dict[str, str] = {}
        """Each value says why the file could not be read."""
        self.origins: dict[Owner, str] = {}
        """Each package's metadata folder, or its wheel."""
        self._read: dict[tuple[int, int], Binary | str | None] = {}

    def add_folder(self, folder: str) -> None:
        def on_error(path: str, why: str) -> None:
            # An image has folders that only root may read, and that is no fault unless packages are in them.
            if folder != "/" or _SITE.match(f"{path}/"):
                self.problems[path] = why

        found: list[tuple[str, Binary]] = []
        metadata: list[str] = []
        for path, is_link in self.tree.walk(folder, on_error):
            site = _SITE.match(path)
            if is_link and not self._follow(path, site and site[0], folder != "/"):
                continue
            if path.endswith(".dist-info/RECORD"):
                metadata.append(posixpath.dirname(path))
            elif path.endswith(".whl"):
                self.wheels.append(path)
            elif binary.may_be_binary(path) and (read := self.binary(path, report=folder != "/" or bool(site))):
                found.append((path, read))
        self._assign(found, metadata, folder)

    def _follow(self, path: str, site: str | None, report: bool) -> bool:
        """Whether a link is a package's own file. Other links are second names of what the walk finds anyway."""
        try:
            target = self.tree.resolve(path)
        except OSError as error:
            if site:
                self._site(site).dangling.append(path)
            elif report:
                self.problems[path] = f"it is a link that leads nowhere ({error.strerror})"
            return False
        if site and not target.startswith(f"{site}/"):
            self._site(site).link_targets.add(posixpath.dirname(target))
            return True
        # A library that is only linked into a folder under audit would otherwise go unread.
        return report and not site and ".so" in path

    def _site(self, path: str) -> Site:
        return self.sites.get(path) or self.sites.setdefault(path, Site(path))

    def binary(self, path: str, report: bool = False) -> Binary | None:
        try:
            outside = self.tree.outside(path)
            status = os.stat(outside)
        except (OSError, ValueError):
            return None
        key = (status.st_dev, status.st_ino)
        if key not in self._read and stat.S_ISREG(status.st_mode):
            try:
                self._read[key] = binary.read(outside, path, linking=True)
            except OSError as error:
                self._read[key] = error.strerror
            except Corrupt as error:
                self._read[key], report = str(error), report or ".so" in path
        result = self._read.get(key)
        if isinstance(result, str) and report:
            self.problems[path] = result
        return result if isinstance(result, Binary) else None

    def sources(self, owner: Owner, suffix: str = ".py") -> Iterator[tuple[str, bytes]]:
        """The name and the text of each of a package's source files."""
        origin = self.origins.get(owner, "")
        if origin.endswith(".whl"):
            with contextlib.suppress(*BAD_ARCHIVE), zipfile.ZipFile(origin) as archive:
                for member in archive.infolist():
                    if member.filename.endswith(suffix) and member.file_size <= _LARGEST_SOURCE:
                        yield member.filename, archive.read(member)
        elif origin:
            for row in self.tree.text(f"{origin}/RECORD").splitlines():
                if (file := row.rsplit(",", 2)[0]).endswith(suffix):
                    yield file, self.tree.read(f"{posixpath.dirname(origin)}/{file}", _LARGEST_SOURCE)

    def pins(self, site: Site, name: str) -> Iterator[tuple[Owner, str]]:
        """The packages that keep the named one from being upgraded, with their requirements."""
        for owner in site.owners:
            lines = re.findall(r"^Requires-Dist: (.*)", self.tree.text(f"{self.origins[owner]}/METADATA"), re.MULTILINE)
            # Nothing records which extras were installed, and most are for a package's own tests.
            lines = [line for line in lines if not re.search(r";.*\bextra\b", line)]
            for requirement in filter(None, map(requirements.parse, lines)):
                if requirement.name == name and re.search(r"==|<|~=", requirement.specifier):
                    yield owner, str(requirement)
                    break

    def _assign(self, found: list[tuple[str, Binary]], metadata: list[str], top: str) -> None:
        owners: dict[str, Owner | None] = dict.fromkeys(path for path, _ in found)
        by_site: dict[str, list[str]] = {}
        for folder in metadata:
            by_site.setdefault(posixpath.dirname(folder), []).append(folder)
        for path, folders in by_site.items():
            # Metadata also lies in vendored packages and source trees, where no Python looks for it.
            if path == top or ((site_match := _SITE.match(f"{path}/")) and site_match[0] == path):
                self._read_records(self._site(path), sorted(folders), owners)
        self._ask_dpkg({path for path, read in found if read.fatbins and not owners[path]}, owners)

        for path, read in found:
            self.libraries.append(library := Library(path, read, owners[path]))
            parents = (path[: match.start()] for match in re.finditer("/", path))
            if site := next((self.sites[parent] for parent in parents if parent in self.sites), None):
                site.libraries.append(library)

    def _read_records(self, site: Site, folders: list[str], owners: dict[str, Owner | None]) -> None:
        written: dict[str, tuple[str, Owner]] = {}
        for folder in folders:
            name, _, version = posixpath.basename(folder).removesuffix(".dist-info").partition("-")
            marker = self.tree.text(f"{folder}/{BUILT_MARKER}")
            site.owners.append(owner := Owner(normal_name(name), version, bool(marker), _says_cuda(marker)))
            self.origins.setdefault(owner, folder)
            try:
                rows = [row for row in csv.reader(self.tree.text(f"{folder}/RECORD").splitlines()) if len(row) > 1]
            except csv.Error as error:
                self.problems[f"{folder}/RECORD"] = str(error)
                continue
            for file, digest, *_ in rows:
                if (path := f"{site.path}/{file}") in owners:
                    owners[path] = owner
                if digest and (earlier := written.setdefault(file, (digest, owner)))[0] != digest:
                    site.overwritten.setdefault((earlier[1], owner), {})[file] = (earlier[0], digest)

    def _ask_dpkg(self, paths: set[str], owners: dict[str, Owner | None]) -> None:
        if not paths:
            return
        for name in self.tree.names("/var/lib/dpkg/info"):
            if name.endswith(".list"):
                for path in paths.intersection(self.tree.text(f"/var/lib/dpkg/info/{name}").splitlines()):
                    owners[path] = Owner(re.split(r":|\.list$", name)[0])


def _says_cuda(marker: str) -> bool:
    try:
        return bool(json.loads(marker)["cuda_sources"])
    except (ValueError, LookupError, TypeError):
        return False
