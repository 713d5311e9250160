"""Puts an audit together. Run as a child, it audits what its argument asks for."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from imgprobe import arch
from imgprobe.audit import device_code, image, known_libraries, loading, opened, overlaps, site_faults, wheel
from imgprobe.audit.linking import Linker
from imgprobe.audit.loader import Loader
from imgprobe.audit.survey import Library, Site, Survey
from imgprobe.audit.tree import Tree
from imgprobe.audit.usage import UsageReader
from imgprobe.binaries.elf import MACHINES
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.system import child
from imgprobe.versions import Version


@dataclass(frozen=True)
class ImageConfig:
    """What an engine knows of an image, and its files do not say."""

    name: str
    env: dict[str, str]
    entrypoint: list[str]


def audit_paths(
    paths: Sequence[str], gpus: Sequence[Gpu], driver: Version | None = None, cpus: Sequence[str] = ()
) -> list[Finding]:
    """Folders, wheels and files of this machine. Installed packages are judged against this machine's libraries.

    `cpus` are the targets' own, as `uname -m` names them, where the targets imply any.
    """
    survey = Survey(Tree())
    for path in map(os.path.abspath, paths):
        if os.path.isdir(path):
            for folder in map(os.path.realpath, (path, *_system_sites(survey.tree, path))):
                if folder not in survey.sites:
                    survey.add_folder(folder)
        elif not os.path.lexists(path):
            raise BadInput(f"{path} does not exist.", "Name a folder, a wheel or a library.")
        elif path.endswith(".whl"):
            survey.wheels.append(path)
        elif binary := survey.binary(path, report=True):
            survey.libraries.append(Library(path, binary, None))
            survey.named.add(path)
        else:
            survey.problems.setdefault(path, "it is not a 64-bit ELF file, a fatbin or a wheel")
    for path in survey.wheels:
        if survey.tree.identity(path):
            wheel.add(survey, path)
        else:
            survey.problems[path] = "it is not a file"
    return list(_common(survey, Loader(survey, os.environ), ", ".join(paths), gpus, driver, cpus))


def audit_image(
    top: str, config: ImageConfig | None, gpus: Sequence[Gpu], driver: Version | None = None
) -> list[Finding]:
    """`top` is where the image is unpacked, or empty for the one that this process is in."""
    return _of_image(_image_tree(top, config), config, gpus, driver)


def _image_tree(top: str, config: ImageConfig | None) -> Tree:
    # Under a cluster's launcher, mounts are the cluster's. In imgtool's own container they are the image's volumes.
    return Tree(top, enter_mounts=config is not None)


def _of_image(tree: Tree, config: ImageConfig | None, gpus: Sequence[Gpu], driver: Version | None) -> list[Finding]:
    survey = Survey(tree)
    survey.add_folder("/")
    survey.libraries = [each for each in survey.libraries if not known_libraries.BESIDE_THE_POINT.search(each.path)]
    env, name = (config.env, config.name) if config else (dict(os.environ), "/")
    loader = Loader(survey, env)
    return [
        *_common(survey, loader, name, gpus, driver),
        *(finding for site in survey.sites.values() for finding in site_faults.root_only(site, tree)),
        *image.driver_libraries(tree, loader, driver),
        *image.nccl_plugins(survey, loader, env),
        *image.torchrun(tree, env),
        # Inside a running container, the runtime has already replaced the image's own variables.
        *(image.launchers(tree, name, env, config.entrypoint) if config else ()),
    ]


def _common(
    survey: Survey, loader: Loader, subject: str, gpus: Sequence[Gpu], driver: Version | None, cpus: Sequence[str] = ()
) -> Iterator[Finding]:
    usage = UsageReader(survey)
    yield from device_code.findings(survey, usage, subject, gpus, driver)
    yield from loading.small_pages(survey.libraries)
    for site in survey.sites.values():
        yield from _loading(survey, site, loader, usage, cpus)
        yield from overlaps.findings(survey, site)
        yield from site_faults.dangling(site, survey.tree)
        if driver:
            yield from site_faults.runtime(site.venv, site_faults.cuda_of(site), gpus, driver)
    if driver and not any(map(site_faults.cuda_of, survey.sites.values())):
        linkages = filter(None, (each.binary.linkage for each in survey.libraries))
        names = " ".join(name for each in linkages for name in (each.soname or "", *each.needed))
        majors = set(map(int, re.findall(r"libcudart\.so\.([0-9]{1,3})\b", names)))
        yield from site_faults.runtime(subject, majors, gpus, driver)
    for path, why in survey.problems.items():
        remedy = "Download or install it again, or audit it as a user who can read it."
        yield Finding("audit.unreadable", "fail", None, "read", path, f"It cannot be read: {why}.", remedy)


def _loading(survey: Survey, site: Site, loader: Loader, usage: UsageReader, cpus: Sequence[str]) -> Iterator[Finding]:
    shell = survey.binary("/bin/sh")
    machine = shell.machine if shell else None
    interpreter = survey.binary(path := f"{site.venv}/bin/python")
    python = Library(survey.tree.resolve(path), interpreter, None) if interpreter else None
    # A venv is for its own Python's CPU. A bare folder of packages is for the targets'.
    named = [number for number, name in MACHINES.items() if name.replace("-", "_") in cpus]
    wanted = [interpreter.machine] if interpreter else named or list(filter(None, [machine]))
    yield from loading.foreign_cpus(site, wanted)

    # Another CPU's libraries cannot be judged against this system's.
    native = [each for each in site.libraries if each.binary.linkage and machine in (None, each.binary.machine)]
    if native:
        system = [each for each in survey.sites.values() if not survey.tree.stat(f"{each.venv}/pyvenv.cfg")]
        shared = [each for each in system if each is not site] if _sees_system(survey.tree, site) else []
        linker = Linker(site, shared, loader, machine, python)
        yield from loading.LoadingJudge(survey, site, linker, usage, native).findings()
        yield from opened.findings(site, linker, loader, survey.tree)


def _system_sites(tree: Tree, venv: str) -> list[str]:
    """The packages of its base Python, if the folder is a venv that sees them."""
    config = tree.text(f"{venv}/pyvenv.cfg")
    home = re.search(r"^home *= *(.*)/bin$", config, re.MULTILINE)
    if not home or not re.search(r"include-system-site-packages *= *true", config):
        return []
    places = ("lib/{}/site-packages", "local/lib/{}/dist-packages")
    folders = (f"{home[1]}/{place.format(python)}" for python in tree.names(f"{venv}/lib") for place in places)
    return list(filter(os.path.isdir, folders))


def _sees_system(tree: Tree, site: Site) -> bool:
    return not re.search(r"include-system-site-packages *= *false", tree.text(f"{site.venv}/pyvenv.cfg"))


def _answer(paths: Sequence[str], gpus: Sequence[Gpu], config: ImageConfig | None) -> dict[str, object]:
    """Of a whole image, this also says which paths the findings depend on."""
    if paths:
        return {"findings": list(map(asdict, audit_paths(paths, gpus))), "reached": None}
    found = _of_image(tree := _image_tree("", config), config, gpus, None)
    return {"findings": list(map(asdict, found)), "reached": sorted(tree.reached)}


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    described = ImageConfig(**request["config"]) if request["config"] else None
    child.answer(_answer(request["paths"], arch.parse(request["arch"]).gpus, described))
