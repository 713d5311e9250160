"""The package model that every kind of lock is read into: a package and its files, for one Python on one CPU."""

import html
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging import tags
from packaging.markers import Marker
from packaging.pylock import Package as PylockPackage
from packaging.pylock import PackageArchive, PackageWheel, Pylock
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from imgtool.config.platforms import Platform
from imgtool.config.pyproject import Pyproject
from imgtool.config.schema import VenvConfig

_NEWEST_GLIBC = 60

# Both uv and coreutils have these. The best comes first.
CHECKED_IN_BUILD = ("sha256", "sha512", "sha384", "md5")


@dataclass(frozen=True)
class Target:
    python: str
    platform: Platform

    @property
    def full_version(self) -> str:
        """The patch release is the base image's to choose, and is taken to be a late one."""
        return f"{self.python}.99"

    def matches(self, marker: str) -> bool:
        if marker not in self._verdicts:
            self._verdicts[marker] = not marker or Marker(marker).evaluate(self.environment)
        return self._verdicts[marker]

    def suits(self, wheel_name: str) -> bool:
        try:
            return not self._tags.isdisjoint(parse_wheel_filename(wheel_name)[3])
        except InvalidWheelFilename:
            return False

    @cached_property
    def _verdicts(self) -> dict[str, bool]:
        return {}

    @cached_property
    def environment(self) -> dict[str, str]:
        return {
            "implementation_name": "cpython",
            "implementation_version": self.full_version,
            "os_name": "posix",
            "platform_machine": self.platform.machine,
            "platform_python_implementation": "CPython",
            "platform_release": "",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": self.full_version,
            "python_version": self.python,
            "sys_platform": "linux",
        }

    @cached_property
    def _tags(self) -> frozenset[tags.Tag]:
        version = tuple(map(int, self.python.split(".")))
        abi = "cp" + self.python.replace(".", "")
        systems = ["linux", "manylinux1", "manylinux2010", "manylinux2014"]
        systems += [f"manylinux_2_{minor}" for minor in range(5, _NEWEST_GLIBC)]
        names = [f"{system}_{self.platform.machine}" for system in systems]
        return frozenset([*tags.cpython_tags(version, [abi], names), *tags.compatible_tags(version, abi, names)])


@dataclass(frozen=True)
class File:
    url: str
    sha256: str | None
    size: int | None = None
    other_hash: tuple[str, str] | None = None
    """This is an algorithm and a digest, for a file whose SHA-256 is not known."""
    stated_name: str | None = None
    """A pylock.toml may give a file another name than its address has."""

    @classmethod
    def hashed(cls, url: str, hashes: Mapping[str, str], size: int | None = None, name: str | None = None) -> "File":
        known = {algorithm.lower(): digest.lower() for algorithm, digest in hashes.items() if algorithm}
        best = next((each for each in (*CHECKED_IN_BUILD, *sorted(known)) if each in known), None)
        other = (best, known[best]) if best and best != "sha256" else None
        file = cls(url, known.get("sha256"), size, other)
        return file if name in (None, file.name) else replace(file, stated_name=name)

    @property
    def hashes(self) -> dict[str, str]:
        return {"sha256": self.sha256} if self.sha256 else dict([self.other_hash] if self.other_hash else [])

    @property
    def checksum(self) -> str | None:
        """Return the hash as docker/runtime/fetch takes it."""
        return self.sha256 or (":".join(self.other_hash) if self.other_hash else None)

    @property
    def name(self) -> str:
        return self.stated_name or unquote(urlsplit(self.url).path.rpartition("/")[2])

    @property
    def local(self) -> str | None:
        """Return its path if it is on this machine, and so must be copied into the build context."""
        parts = urlsplit(self.url)
        return unquote(parts.path) if parts.scheme == "file" else None


@dataclass(frozen=True)
class Git:
    url: str
    commit: str
    revision: str | None = None
    lfs: bool = False
    """The checkout has the files of Git LFS in place of their pointers."""


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    """The version is empty if a local package computes it during its build."""
    index: str | None = None
    wheels: tuple[File, ...] = ()
    """These are compatible with the Python and the CPU. uv picks among them, since only the image knows its glibc."""
    sdist: File | None = None
    git: Git | None = None
    subdirectory: str | None = None
    folder: str | None = None
    """A local package's folder is relative to the project's."""
    editable: bool = False
    has_other_wheels: bool = field(default=False, compare=False)

    @property
    def files(self) -> tuple[File, ...]:
        """Return the files that a build may download for the package."""
        if self.wheels or not self.sdist:
            return self.wheels
        return (self.sdist,)

    def with_addresses(self, changed: Callable[[str], str]) -> "Package":
        return replace(
            self,
            index=self.index and changed(self.index),
            wheels=tuple(replace(wheel, url=changed(wheel.url)) for wheel in self.wheels),
            sdist=self.sdist and replace(self.sdist, url=changed(self.sdist.url)),
            git=self.git and replace(self.git, url=changed(self.git.url)),
        )

    @property
    def is_pure_python(self) -> bool:
        return bool(self.wheels) and all(wheel.name.endswith("-any.whl") for wheel in self.wheels)

    @property
    def installable(self) -> bool:
        return bool(self.files or self.git or self.folder)


Graph = Mapping[str, frozenset[str]]
"""This maps each package to its direct dependencies."""


@dataclass(frozen=True)
class Resolution:
    """What a lock gives one venv, for one target."""

    packages: tuple[Package, ...]
    requires: Graph
    direct: frozenset[str] | None
    """The project asks for these packages itself. It is None if the lock does not say."""
    origin: str = ""
    """If there is no uv.lock, this names the files that the packages came from."""
    unpinned: tuple[str, ...] = ()
    """uv chose the versions of these packages just now."""
    from_base: tuple[str, ...] = ()
    """These packages were left to the base image."""
    base_requirements: tuple[str, ...] = ()
    """The project requires this of them."""
    torch_requirements: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """This maps a package's name and version to the torch versions that it requires, if torch is overridden."""
    digests: Mapping[str, str] = field(default_factory=dict)
    """A pylock.toml records these of its inputs, by their keys there."""


class Lock(Protocol):
    """Says which packages a project's venvs get: a uv.lock, or for a project with none, pylock.toml files or uv."""

    pyproject: Pyproject
    files: tuple[Path, ...]
    """The packages are read from these files. The first is the main one."""
    description: str
    """This ends the phrase "the project NAME, as"."""
    requires_python: str
    supported_markers: Sequence[str]
    conflicts: Sequence[Sequence[Mapping[str, str]]]
    overridden: frozenset[str]
    """These packages are replaced or removed by override-dependencies or exclude-dependencies."""
    sha256: str | None
    """Only a uv.lock has this, since it alone is the same for every target."""
    local_packages: dict[str, str | None]
    """This has each local package that is known so far, with its folder from the project's if it can be installed."""

    def venv(self, name: str, config: VenvConfig, target: Target) -> Resolution: ...

    def group(self, name: str, target: Target) -> tuple[Package, ...]:
        """Return the packages of one dependency group, for a compile."""


def name_in(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0])


def install_lists(packages: Sequence[Package]) -> dict[str, str]:
    """Return the files that tell install_wheels.py what to install, by what is added to the lock's name.

    A pylock.toml needs a hash for each file, and some indexes publish none. Those wheels go on a page of links.
    """
    unhashed = [each for each in packages if not all(wheel.hashes for wheel in each.wheels)]
    files = {"": pylock(each for each in packages if each not in unhashed)}
    if unhashed:
        links = {each.name: [wheel.name if wheel.local else wheel.url for wheel in each.wheels] for each in unhashed}
        files[".html"] = "".join(f'<a href="{html.escape(link)}"></a>\n' for each in links.values() for link in each)
        files[".txt"] = "".join(f"{_requirement(each)}\n" for each in unhashed)
    return files


def _requirement(package: Package) -> str:
    if package.index is None and not package.wheels[0].local:
        return f"{package.name} @ {package.wheels[0].url}"
    return f"{package.name}=={package.version}"


def pylock(packages: Iterable[Package]) -> str:
    """Return the wheels as a pylock.toml (PEP 751), from which uv installs without asking any index."""
    lock = Pylock(lock_version=Version("1.0"), created_by="imgtool", packages=[_entry(each) for each in packages])
    # tomlkit would take a twentieth of a build in which nothing has changed.
    return tomli_w.dumps(lock.to_dict())


def _entry(package: Package) -> PylockPackage:
    name, version = canonicalize_name(package.name), Version(package.version)
    wheels = [_wheel(file) for file in package.wheels]
    if package.index is None:
        archive = PackageArchive(url=wheels[0].url, path=wheels[0].path, hashes=wheels[0].hashes)
        return PylockPackage(name=name, version=version, archive=archive)
    index = None if package.wheels[0].local else package.index
    return PylockPackage(name=name, version=version, index=index, wheels=wheels)


def _wheel(file: File) -> PackageWheel:
    if file.local:
        return PackageWheel(path=file.name, hashes=file.hashes)
    return PackageWheel(name=file.stated_name, url=file.url, hashes=file.hashes)
