"""A locked package, as it applies to one Python on one platform."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import tomlkit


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
        """Its path, if it is on this machine and so must travel in the build context."""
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
    """Empty where a local package works it out as it builds."""
    index: str | None = None
    wheels: tuple[File, ...] = ()
    """Those that suit the Python and the CPU. uv picks among them, since only the image knows its glibc."""
    sdist: File | None = None
    git: Git | None = None
    subdirectory: str | None = None
    folder: str | None = None
    """From the project's own folder."""
    editable: bool = False
    has_other_wheels: bool = field(default=False, compare=False)

    @property
    def files(self) -> tuple[File, ...]:
        """What a build may download for it."""
        return self.wheels or ((self.sdist,) if self.sdist else ())

    @property
    def is_pure_python(self) -> bool:
        return bool(self.wheels) and all(wheel.name.endswith("-any.whl") for wheel in self.wheels)

    @property
    def installable(self) -> bool:
        return bool(self.files or self.git or self.folder)


def pylock(packages: Iterable[Package]) -> str:
    """Wheels as a pylock.toml (PEP 751), from which uv installs without asking any index."""
    return tomlkit.dumps({"lock-version": "1.0", "created-by": "imgtool", "packages": list(map(_entry, packages))})


def _entry(package: Package) -> dict[str, Any]:
    files = [
        {**({"path": f.name} if f.local else {"url": f.url}), "hashes": {"sha256": f.sha256} if f.sha256 else {}}
        for f in package.wheels
    ]
    entry = {"name": package.name, "version": package.version}
    if package.index is None:
        return {**entry, "archive": files[0]}
    return {**entry, **({} if package.wheels[0].local else {"index": package.index}), "wheels": files}


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    # ssh's user is part of the address, and no secret.
    return url if parts.scheme == "ssh" else url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
