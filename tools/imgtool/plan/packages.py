"""A locked package, as it applies to one Python on one platform."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import tomlkit
from packaging.pylock import Package as PylockPackage
from packaging.pylock import PackageArchive, PackageWheel, Pylock
from packaging.utils import canonicalize_name
from packaging.version import Version


@dataclass(frozen=True)
class File:
    url: str
    sha256: str | None
    size: int | None = None

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path.rpartition("/")[2])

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

    @property
    def is_pure_python(self) -> bool:
        return bool(self.wheels) and all(wheel.name.endswith("-any.whl") for wheel in self.wheels)

    @property
    def installable(self) -> bool:
        return bool(self.files or self.git or self.folder)


def install_lists(packages: Sequence[Package]) -> dict[str, str]:
    """Return the files that tell install_wheels.py what to install, by what is added to the lock's name.

    A pylock.toml needs a hash for each file, and some indexes publish none. Those wheels go on a page of links.
    """
    unhashed = [each for each in packages if not all(wheel.sha256 for wheel in each.wheels)]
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
    return tomlkit.dumps(lock.to_dict())


def _entry(package: Package) -> PylockPackage:
    name, version = canonicalize_name(package.name), Version(package.version)
    wheels = [_wheel(file) for file in package.wheels]
    if package.index is None:
        archive = PackageArchive(url=wheels[0].url, path=wheels[0].path, hashes=wheels[0].hashes)
        return PylockPackage(name=name, version=version, archive=archive)
    index = None if package.wheels[0].local else package.index
    return PylockPackage(name=name, version=version, index=index, wheels=wheels)


def _wheel(file: File) -> PackageWheel:
    hashes = {"sha256": file.sha256} if file.sha256 else {}
    if file.local:
        return PackageWheel(path=file.name, hashes=hashes)
    return PackageWheel(url=file.url, hashes=hashes)


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    # ssh's user is part of the address, and no secret.
    return url if parts.scheme == "ssh" else url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
