"""Lists what an image contains, with no verdict: its packages, their sizes and GPU code, and its CUDA libraries."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from imgprobe import gpus, versions
from imgprobe.audit import coverage, known_libraries
from imgprobe.audit.survey import Library, Owner, Survey
from imgprobe.audit.tree import Tree
from imgprobe.findings import Finding
from imgprobe.system import dpkg

ID = "audit.contents"
APT = "apt"
# For each library: the wheels and apt packages that bring it, and its file's name.
_CUDA_LIBRARIES = {
    "CUDA": (r"nvidia-cuda-runtime(-cu\d+)?|cuda-cudart-\d+-\d+", "libcudart"),
    "cuDNN": (r"nvidia-cudnn(-cu\d+)?|libcudnn\d+(-cuda-\d+)?", "libcudnn"),
    "NCCL": (r"nvidia-nccl(-cu\d+)?|libnccl2", "libnccl"),
}


@dataclass(frozen=True)
class InstalledPackage:
    name: str
    version: str
    place: str
    """This is its venv or Python, or `apt`. A library that belongs to no package has its folder."""
    bytes: int
    code: list[str]
    """It has device code for these architectures, such as sm_90a and compute_100."""
    serves: dict[str, str]
    """For each GPU architecture on which some of that code loads, this has the best of `coverage.KINDS`."""


@dataclass(frozen=True)
class Contents:
    packages: list[InstalledPackage]
    versions: dict[str, list[str]]
    """These are the versions of CUDA, cuDNN and NCCL."""

    @classmethod
    def of_json(cls, data: Mapping[str, Any]) -> Contents:
        return cls([InstalledPackage(**each) for each in data["packages"]], data["versions"])

    def as_finding(self) -> Finding:
        return Finding(ID, "pass", None, "read", "/", f"It has {len(self.packages)} packages.", None, asdict(self))


def read(top: str) -> Contents:
    """`top` is where the image is unpacked, or empty for the one that this process is in."""
    survey = Survey(Tree(top))
    survey.add_folder("/")
    survey.libraries = [each for each in survey.libraries if not known_libraries.BESIDE_THE_POINT.search(each.path)]
    packages = [*_in_sites(survey), *_outside_sites(survey)]
    found = {name: _versions(packages, survey.libraries, *names) for name, names in _CUDA_LIBRARIES.items()}
    return Contents(packages, found)


def _in_sites(survey: Survey) -> Iterator[InstalledPackage]:
    for site in survey.sites.values():
        libraries: dict[Owner | None, list[Library]] = defaultdict(list)
        for library in site.libraries:
            libraries[library.owner].append(library)
        for owner in site.owners:
            size = _recorded_size(survey.tree, survey.origins[owner])
            yield _package(owner.name, owner.version, site.venv, size, libraries[owner])


def _outside_sites(survey: Survey) -> Iterator[InstalledPackage]:
    of_python = {id(each) for site in survey.sites.values() for each in site.libraries if each.owner}
    with_code = [each for each in survey.libraries if each.binary.fatbins and id(each) not in of_python]
    for fields in dpkg.installed(survey.tree.text(dpkg.STATUS_PATH)):
        name, kibibytes = fields.get("Package", ""), fields.get("Installed-Size", "")
        own = [each for each in with_code if each.owner == Owner(name)]
        yield _package(name, fields.get("Version", ""), APT, int(kibibytes) * 1024 if kibibytes.isdecimal() else 0, own)
    for library in with_code:
        if library.owner is None:
            folder, name = posixpath.split(library.path)
            yield _package(name, "", folder, _size(survey.tree, library.path), [library])


def _recorded_size(tree: Tree, metadata: str) -> int:
    total = 0
    for row in tree.text(f"{metadata}/RECORD").splitlines():
        name, *_, size = [*row.rsplit(",", 2), ""][:3]
        total += int(size) if size.isdecimal() else _size(tree, f"{posixpath.dirname(metadata)}/{name}")
    return total


def _size(tree: Tree, path: str) -> int:
    status = tree.stat(path)
    return status.st_size if status else 0


def _package(name: str, version: str, place: str, size: int, libraries: Sequence[Library]) -> InstalledPackage:
    codes = {code for each in libraries for fatbin in each.binary.fatbins if not fatbin.empty for code in fatbin.codes}
    serves = {}
    for gpu in gpus.BY_ARCH.values():
        if kinds := [kind for code in codes if (kind := coverage.kind(code, gpu))]:
            serves[gpu.arch] = min(kinds, key=coverage.KINDS.index)
    return InstalledPackage(name, version, place, size, list(dict.fromkeys(map(str, sorted(codes)))), serves)


def _versions(packages: Sequence[InstalledPackage], libraries: Sequence[Library], names: str, stem: str) -> list[str]:
    found = {each.version.partition("-")[0] for each in packages if re.fullmatch(names, each.name)}
    for library in libraries:
        # A toolkit that was unpacked by hand has its version only in its files' names.
        match = re.fullmatch(rf"{stem}\.so\.(\d+\.[\d.]+)", posixpath.basename(library.path))
        if match and not any(version.startswith(match[1]) for version in found):
            found.add(match[1])
    return sorted(found, key=versions.parse)
