"""The differences between two images."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from imgprobe.audit.contents import InstalledPackage
from imgprobe.gpus import Gpu
from imgtool.inspection import Description


@dataclass(frozen=True)
class Change:
    """`old` is None for what was added, and `new` for what was removed."""

    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class PackageChange(Change):
    place: str
    bytes: int
    """The package grew by this much."""


@dataclass(frozen=True)
class CodeChange(Change):
    """`old` and `new` say how the package's code serves the GPU, such as `native` or `ptx-only`."""

    place: str
    arch: str


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    old_bytes: int
    new_bytes: int
    pull_bytes: int
    pull_layers: int
    packages: list[PackageChange]
    environment: list[Change]
    settings: list[Change]
    gpu_code: list[CodeChange]


def compare(old: Description, new: Description, gpus: Sequence[Gpu], to_pull: Sequence[int]) -> Comparison:
    before, after = _by_place(old), _by_place(new)
    pairs = {key: (before.get(key), after.get(key)) for key in sorted({*before, *after})}
    packages, code = [], []
    for (name, place), (first, second) in pairs.items():
        versions = [each.version if each else None for each in (first, second)]
        growth = (second.bytes if second else 0) - (first.bytes if first else 0)
        if versions[0] != versions[1]:
            packages.append(PackageChange(name, versions[0], versions[1], place, growth))
        for gpu in gpus:
            kinds = [each.serves.get(gpu.arch) if each else None for each in (first, second)]
            if kinds[0] != kinds[1]:
                code.append(CodeChange(name, kinds[0], kinds[1], place, gpu.arch))
    return Comparison(
        old.image.title,
        new.image.title,
        old.size,
        new.size,
        sum(to_pull),
        len(to_pull),
        packages,
        list(_changes(old, old.image.env, new, new.image.env)),
        list(_changes(old, _settings(old), new, _settings(new))),
        code,
    )


def _by_place(described: Description) -> dict[tuple[str, str], InstalledPackage]:
    return {(each.name, each.place): each for each in described.contents.packages}


def _settings(described: Description) -> dict[str, str]:
    image = described.image
    settings = {
        "platform": f"linux/{image.machine}",
        "user": image.user,
        "working folder": image.workdir,
        "entrypoint": shlex.join(image.entrypoint),
        "command": shlex.join(image.cmd),
        "targets": ",".join(gpu.arch for gpu in described.built_for),
    }
    return {name: value for name, value in settings.items() if value}


def _changes(
    old: Description, before: Mapping[str, str], new: Description, after: Mapping[str, str]
) -> Iterator[Change]:
    for name in sorted({*before, *after}):
        if before.get(name) != after.get(name):
            first = old.masked(before[name], name) if name in before else None
            yield Change(name, first, new.masked(after[name], name) if name in after else None)
