"""The packages of one venv on one platform, read from and written as pylock.toml (PEP 751)."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging import tags
from packaging.markers import Marker
from packaging.utils import parse_wheel_filename

from imgtool.plan.platforms import Platform

_NEWEST_GLIBC = 60


@dataclass(frozen=True)
class File:
    url: str
    sha256: str | None
    size: int | None

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path.rpartition("/")[2])


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    index: str | None
    wheels: tuple[File, ...]
    """Those that suit the Python and the CPU. uv picks among them, since only the image knows its glibc."""
    sdist: File | None = None

    @property
    def files(self) -> tuple[File, ...]:
        """What a build may download for it."""
        return self.wheels or ((self.sdist,) if self.sdist else ())


def read(pylock: str, python: str, platform: Platform) -> tuple[Package, ...]:
    environment = _marker_environment(python, platform)
    supported = _tags(python, platform)
    found = []
    for entry in tomllib.loads(pylock).get("packages", ()):
        if "marker" not in entry or Marker(entry["marker"]).evaluate(environment):
            wheels = (_file(wheel) for wheel in entry.get("wheels", ()))
            suitable = tuple(wheel for wheel in wheels if supported & parse_wheel_filename(wheel.name)[3])
            index = without_credentials(entry["index"]) if "index" in entry else None
            sdist = _file(entry["sdist"]) if "sdist" in entry else None
            found.append(Package(entry["name"], entry["version"], index, suitable, sdist))
    return tuple(sorted(found, key=lambda package: package.name))


def write(packages: Iterable[Package]) -> str:
    entries = [
        _present(name=each.name, version=each.version, index=each.index, wheels=[_entry(file) for file in each.wheels])
        for each in packages
    ]
    return tomli_w.dumps({"lock-version": "1.0", "created-by": "imgtool", "packages": entries})


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _file(entry: Mapping[str, Any]) -> File:
    return File(without_credentials(entry["url"]), entry.get("hashes", {}).get("sha256"), entry.get("size"))


def _entry(file: File) -> dict[str, Any]:
    return {"url": file.url, "hashes": _present(sha256=file.sha256)}


def _present(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _marker_environment(python: str, platform: Platform) -> dict[str, str]:
    # The patch release is the base image's to choose, and is taken to be a late one.
    full = f"{python}.99"
    return {
        "implementation_name": "cpython",
        "implementation_version": full,
        "os_name": "posix",
        "platform_machine": platform.machine,
        "platform_python_implementation": "CPython",
        "platform_release": "",
        "platform_system": "Linux",
        "platform_version": "",
        "python_full_version": full,
        "python_version": python,
        "sys_platform": "linux",
    }


def _tags(python: str, platform: Platform) -> frozenset[tags.Tag]:
    version = tuple(map(int, python.split(".")))
    abi = "cp" + python.replace(".", "")
    systems = ["linux", "manylinux1", "manylinux2010", "manylinux2014"]
    systems += [f"manylinux_2_{minor}" for minor in range(5, _NEWEST_GLIBC)]
    platforms = [f"{system}_{platform.machine}" for system in systems]
    return frozenset([*tags.cpython_tags(version, [abi], platforms), *tags.compatible_tags(version, abi, platforms)])
