"""Whether each package's libraries can load: their dependencies, symbols, versions and CPU."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping

from imgprobe import versions
from imgprobe.audit.known import DRIVER
from imgprobe.audit.loader import Loader
from imgprobe.audit.survey import Library, Owner, Site
from imgprobe.elf import EM_CUDA, MACHINES
from imgprobe.findings import Finding, Status

_GPU_LIBRARY = re.compile(r"lib(cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|nvrtc|nvJitLink|nccl|torch|c10)")
# What only an optional plugin needs: MPI, UCX, InfiniBand and other fabrics, and other threading layers.
_OPTIONAL = re.compile(r"lib(mpi|oshmem|open-|pmi|uc[pstmc]\b|ibverbs|ibumad|mlx5|rdmacm|efa|fabric|gdrapi|doca|tbb)")
# These are several files that must be of one release, and cuDNN opens its parts only when it needs them.
_FAMILY = re.compile(r"lib(cudnn|cublas|nccl|nvshmem)(?:Lt|_(?!ep)[a-z_]+)?\.so\.([0-9]+)$")
_CUDA_MAJOR = re.compile(r"cu(?:da)?[-_]?(1[1-9])")
_PYTHON_SYMBOLS = (b"Py", b"_Py")


def _finding(name: str, status: Status, subject: str, message: str, remedy: str, **evidence: object) -> Finding:
    return Finding(f"audit.{name}", status, None, "read", subject, message, remedy, evidence)


def _named(library: Library) -> str:
    return posixpath.basename(library.path) + (f" of {library.owner}" if library.owner else "")


class Linker:
    """For the packages that one Python sees."""

    def __init__(self, site: Site, shared: list[Site], loader: Loader, machine: int | None) -> None:
        self._site, self._loader, self._machine = site, loader, machine
        self._visible = [each for part in (site, *shared) for each in part.libraries if each.binary.linkage]
        # Packages load their libraries before the extensions that need them, and the loader then matches by name.
        self._preloaded: dict[str, Library] = {}
        for library in (each for each in self._visible if machine in (None, each.binary.machine)):
            assert library.binary.linkage
            for name in (library.binary.linkage.soname, posixpath.basename(library.path)):
                self._preloaded.setdefault(name or "", library)
        self._providers: dict[int, list[Library]] = {}
        self._exports: dict[int, frozenset[int]] = {}
        self._wanted = {hash(name) for library in site.libraries for name in library.binary.undefined}
        for library in self._visible:
            for symbol in self._defined(library):
                self._providers.setdefault(symbol, []).append(library)

    def _defined(self, library: Library) -> frozenset[int]:
        if id(library.binary) not in self._exports:
            self._exports[id(library.binary)] = frozenset(self._wanted.intersection(library.binary.defined))
        return self._exports[id(library.binary)]

    def findings(self) -> Iterator[Finding]:
        libraries = [each for each in self._site.libraries if each.binary.machine != EM_CUDA]
        native = {each.owner for each in libraries if self._machine in (None, each.binary.machine)}
        foreign: set[Owner | None] = set()
        for library in libraries:
            if self._machine not in (None, library.binary.machine):
                # A debugger, say, may carry helpers for other CPUs beside its own.
                if library.owner not in native | foreign:
                    foreign.add(library.owner)
                    cpus = [MACHINES.get(x or 0, f"CPU {x}") for x in (library.binary.machine, self._machine)]
                    message = f"{_named(library)} is for {cpus[0]}, and this system is {cpus[1]}."
                    yield _finding("cpu", "fail", library.path, message, f"Install its wheel for {cpus[1]}.")
            elif library.binary.linkage:
                yield from self._check(library)

    def _closure(self, library: Library) -> tuple[dict[str, Library], list[str]]:
        """All that loading it loads, by the name that was asked for, and the names that cannot be found."""
        loaded: dict[str, Library] = {}
        missing = []
        pending: list[tuple[Library, list[str]]] = [(library, [])]
        for requester, inherited in pending:
            for name in requester.binary.linkage.needed if requester.binary.linkage else ():
                if name not in loaded and name not in missing:
                    if found := self._loader.find(name, requester, inherited) or self._preloaded.get(name):
                        loaded[name] = found
                        pending.append((found, [*self._loader.rpath(requester), *inherited]))
                    else:
                        missing.append(name)
        return loaded, missing

    def _check(self, library: Library) -> Iterator[Finding]:
        assert library.binary.linkage
        loaded, missing = self._closure(library)
        own = [name for name in missing if name in library.binary.linkage.needed and not DRIVER.match(name)]
        if any(map(_OPTIONAL.match, missing)) or (own and self._is_for_another_cuda(library)):
            return
        if own:
            present = sorted(
                {x for name in own for x in self._preloaded if x.startswith(name.partition(".so")[0] + ".so.")}
            )
            message = f"{_named(library)} needs {', '.join(own)}, which the loader cannot find."
            message += f" The venv has {', '.join(present)}." * bool(present)
            remedy = "Install a build of the package for this venv's CUDA and torch, or the library that it needs."
            status: Status = "fail" if any(map(_GPU_LIBRARY.match, own)) else "warn"
            yield _finding("libraries", status, library.path, message, remedy, missing=own)

        lacking = [
            (version, name)
            for name, version in library.binary.linkage.version_needs
            if name in loaded and (has := loaded[name].binary.linkage) and has.versions and version not in has.versions
        ]
        if lacking:
            version, name = max(lacking, key=lambda pair: versions.parse(pair[0].rpartition("_")[2]))
            message = f"{_named(library)} needs {version}, which {loaded[name].path} is too old to have."
            remedy = "Use a newer base image, or a wheel for an older manylinux."
            id = "glibc" if version.startswith(("GLIBC", "CXXABI", "GCC")) else "symbols"
            yield _finding(id, "fail", library.path, message, remedy, version=version)
        elif not own and all(map(DRIVER.match, missing)):
            yield from self._symbols(library, loaded, without_driver=bool(missing))

    def _is_for_another_cuda(self, library: Library) -> bool:
        """Some packages ship a part for each CUDA on purpose, and load the one that fits."""
        relative = library.path.removeprefix(self._site.path)
        majors = set(_CUDA_MAJOR.findall(f"{relative} {library.owner}"))
        stem = library.owner and _CUDA_MAJOR.split(library.owner.name)[0]
        return bool(majors) and any(
            other.owner
            and _CUDA_MAJOR.split(other.owner.name)[0] == stem
            and set(_CUDA_MAJOR.findall(f"{other.path.removeprefix(self._site.path)} {other.owner}")) - majors
            for other in self._visible
        )

    def _symbols(self, library: Library, loaded: Mapping[str, Library], without_driver: bool) -> Iterator[Finding]:
        exports = [self._defined(each) for each in loaded.values()]

        def is_defined(name: bytes) -> bool:
            symbol = hash(name)
            if name.startswith(_PYTHON_SYMBOLS) or any(symbol in each for each in exports):
                return True
            # Its package may have loaded another library for all to see, but not a second one of the same name.
            others = (each.binary.linkage for each in self._providers.get(symbol, ()))
            driver = re.match(rb"cu[A-Z]" + rb"|nvml" * without_driver, name)
            return bool(driver) or any(each and each.soname not in loaded for each in others)

        if absent := sorted(name.decode(errors="replace") for name in library.binary.undefined if not is_defined(name)):
            # A plugin may be given symbols by whichever program loads it. Python's extensions have only their own.
            certain = hash(b"PyInit_" + posixpath.basename(library.path).partition(".")[0].encode(errors="replace"))
            sure = certain in library.binary.defined or any(map(_GPU_LIBRARY.match, loaded))
            message = f"{_named(library)} uses {len(absent)} symbol(s) that nothing defines, such as {absent[0][:200]}."
            remedy = (
                "It was built against another release of torch or of a library that it needs. Rebuild it against these."
            )
            yield _finding("symbols", "fail" if sure else "warn", library.path, message, remedy, undefined=absent[:20])


def mixed(site: Site, loader: Loader) -> Iterator[Finding]:
    families: dict[tuple[str, ...], list[Library]] = {}
    for library in site.libraries:
        if (match := _FAMILY.match(posixpath.basename(library.path))) and "/nvidia/" in library.path:
            families.setdefault(match.groups(), []).append(library)
    for (family, _), members in families.items():
        # torch opens the wheel's main file by its path. That file then opens the other parts by name.
        main = min(members, key=lambda each: len(each.path))
        found = ((each, loader.find(posixpath.basename(each.path), main)) for each in members)
        if strangers := [other.path for each, other in found if other and other.binary is not each.binary]:
            folder = posixpath.dirname(main.path)
            message = (
                f"{family} is in {folder}, but the loader takes {', '.join(strangers)} first, so two copies can mix."
            )
            remedy = f"Remove that copy, or put {folder} first on LD_LIBRARY_PATH."
            yield _finding("mixed", "fail", site.venv, message, remedy, family=family, found=strangers)
