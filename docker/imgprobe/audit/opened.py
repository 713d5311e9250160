"""Libraries that are opened by name as a program runs, which no list of dependencies shows."""

from __future__ import annotations

import contextlib
import mmap
import posixpath
import re
from collections.abc import Iterator

from imgprobe.audit import variants
from imgprobe.audit.linking import Linker
from imgprobe.audit.loader import Loader
from imgprobe.audit.survey import Library, Site
from imgprobe.audit.tree import Tree
from imgprobe.audit.variants import Stack
from imgprobe.binaries.elf import ByteSource, Corrupt, Elf
from imgprobe.cuda_libraries import LibraryFamily, family_of_soname
from imgprobe.findings import Finding
from imgprobe.system import system_libraries

_ID = "audit.opened"
_CUDA_LIBRARY = re.compile(rb"\0(lib(?:cudart|nvrtc|nvJitLink|cublas|cublasLt|cudnn|cufft|nccl)\.so[.0-9]*)(?=\0)")
# Larger ones are mostly device code, in NVIDIA's own libraries.
_LARGEST_SEARCHED = 2**25


def findings(site: Site, linker: Linker, loader: Loader, tree: Tree) -> Iterator[Finding]:
    yield from _mixed(site, linker, loader, tree)
    yield from _infiniband(site, linker)
    reported = set()
    for members in variants.families(site.libraries).values():
        for library in members if len(members) == 1 else variants.candidates(members, Stack.of(site))[:1]:
            worth_reading = b"dlopen" in library.binary.undefined and library.owner not in reported
            if worth_reading and (finding := _cuda_libraries(library, linker, tree)):
                reported.add(library.owner)
                yield finding


def _mixed(site: Site, linker: Linker, loader: Loader, tree: Tree) -> Iterator[Finding]:
    families: dict[LibraryFamily, list[Library]] = {}
    for library in site.libraries:
        if (key := family_of_soname(posixpath.basename(library.path))) and "/nvidia/" in library.path:
            families.setdefault(key, []).append(library)
    for (family, major), members in families.items():
        main = min(members, key=lambda each: len(each.path))
        by_name = {posixpath.basename(each.path): each for each in members}
        folder = posixpath.dirname(main.path)
        strangers = []
        for name, member in by_name.items():
            # torch loads the main file. That file then opens the other parts by name.
            found = linker.loaded_by_torch.get(name) or loader.find(name, main)
            if found and found.binary is not member.binary:
                ahead = name in linker.loaded_by_torch or posixpath.dirname(found.path) in loader.library_path
                if ahead or member is not main:
                    strangers.append(found.path)
        message = f"{family} is in {folder}, but the loader takes {', '.join(strangers)} first, so two copies can mix."
        remedy = f"Remove that copy, or put {folder} first on LD_LIBRARY_PATH."
        if not strangers:
            absent = [name for name in loader.names() if family_of_soname(name) == (family, major)]
            wanted = [x for x in absent if x not in by_name and any(_names(each, x, tree) for each in members)]
            strangers = [found.path for name in wanted if (found := loader.find(name, main))]
            message = (
                f"{family} in {folder} opens a part that it lacks, and gets {', '.join(strangers)} of another copy."
            )
            remedy = (
                f"Remove the system's {family}, or use a release of {main.owner or 'the wheel'} that has that part."
            )
        if strangers:
            evidence = {"family": family, "found": strangers}
            yield Finding("audit.mixed", "fail", None, "read", site.venv, message, remedy, evidence)


def _names(library: Library, name: str, tree: Tree) -> bool:
    """Whether the file has that library's name in it. cuDNN adds the version as it runs."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(tree.outside(library.path), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return contents.find(f"{name.partition('.so')[0]}.so".encode()) >= 0
    return False


def _infiniband(site: Site, linker: Linker) -> Iterator[Finding]:
    nccl = next((each for each in site.libraries if posixpath.basename(each.path).startswith("libnccl.so")), None)
    if nccl and not linker.opens("libibverbs.so.1", nccl):
        message = (
            "NCCL cannot find libibverbs.so.1, so between nodes it will silently use TCP in place of InfiniBand "
            "or RoCE. Training on one node is not affected."
        )
        remedy = system_libraries.remedy(["libibverbs.so.1", "libmlx5.so.1"])
        evidence = {"package": nccl.owner and nccl.owner.name, "missing": ["libibverbs.so.1"]}
        yield Finding(_ID, "warn", None, "read", nccl.path, message, remedy, evidence)


def _cuda_libraries(library: Library, linker: Linker, tree: Tree) -> Finding | None:
    package = library.owner.name if library.owner else ""
    wanted: dict[str, list[str]] = {}
    for name in _cuda_names(library, tree):
        wanted.setdefault(name.partition(".so")[0], []).append(name)
    for stem, names in wanted.items():
        found = {name: opened for name in names if (opened := linker.opens(name, library))}
        runtimes = {id(each.binary): each.path for name, each in found.items() if not name.endswith(".so")}
        if stem == "libcudart" and len(runtimes) > 1:
            message = (
                f"{library.title} looks for the CUDA runtime by name, and finds both {' and '.join(runtimes.values())}."
                " It may refuse to run, or take the one that torch does not use."
            )
            remedy = "Remove the other CUDA's runtime, or take its folder off LD_LIBRARY_PATH and out of ld.so.conf."
            evidence = {"package": package, "found": list(runtimes.values())}
            return Finding(_ID, "warn", None, "read", library.path, message, remedy, evidence)
        # A name that ends in a dot is given its version as the program runs.
        versioned = all(name[-1].isdigit() for name in names)
        present = linker.versions_of(stem)
        if not found and versioned and present and set(present).isdisjoint(names):
            message = f"{library.title} opens {' or '.join(names)} as it runs, and the venv has {', '.join(present)}."
            remedy = system_libraries.remedy(names, package)
            return Finding(
                _ID, "warn", None, "read", library.path, message, remedy, {"package": package, "missing": names}
            )
    return None


def _cuda_names(library: Library, tree: Tree) -> list[str]:
    """The names of CUDA's libraries among the file's constants."""
    with contextlib.suppress(OSError, Corrupt), open(tree.outside(library.path), "rb") as file:
        elf = Elf(ByteSource.of_file(file.fileno()))
        for section in elf.sections:
            if section.name == ".rodata" and section.size <= _LARGEST_SEARCHED:
                constants = b"\0" + elf.contents(section).read(0, section.size)
                return sorted({name.decode() for name in _CUDA_LIBRARY.findall(constants)})
    return []
