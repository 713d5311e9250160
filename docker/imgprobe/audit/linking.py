"""Works out what loading each library would load, and what it would then lack."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass

from imgprobe import versions
from imgprobe.audit.known_libraries import DRIVER
from imgprobe.audit.loader import Loader
from imgprobe.audit.survey import Library, Site

GPU_LIBRARY = re.compile(r"lib(cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|nvrtc|nvJitLink|nccl|torch|c10)")
# What only an optional plugin needs: MPI, UCX, InfiniBand and other fabrics, and other threading layers.
_OPTIONAL = re.compile(r"lib(mpi|oshmem|open-|pmi|uc[pstmc]\b|ibverbs|ibumad|mlx5|rdmacm|efa|fabric|gdrapi|doca|tbb)")
_OF_TORCH = ("libtorch", "libc10")
_PYTHON_SYMBOLS = (b"Py", b"_Py")
# Every CPython has these loaded, so an extension may use them without saying so.
_OF_PYTHON = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libutil.so.1")


@dataclass(frozen=True)
class LinkFault:
    kind: str
    """`libraries`, `glibc` or `symbols`, as in the finding's id."""
    certain: bool
    """Otherwise the program that loads the library may supply what it lacks."""
    missing: tuple[str, ...] = ()
    undefined: tuple[str, ...] = ()
    version: str = ""
    provider: Library | None = None
    """The library that is too old, where that is known."""


class Linker:
    """Resolves libraries for the packages that one Python sees."""

    def __init__(self, site: Site, shared: list[Site], loader: Loader, machine: int | None, python: Library | None):
        self._loader = loader
        visible = [each for part in (site, *shared) for each in part.libraries if each.binary.linkage]
        visible = [each for each in visible if machine in (None, each.binary.machine)]
        # Packages load their libraries before the extensions that need them, and the loader then matches by name.
        self._installed: dict[str, Library] = {}
        for library in visible:
            assert library.binary.linkage
            for name in (library.binary.linkage.soname, posixpath.basename(library.path)):
                self._installed.setdefault(name or "", library)
        self._exports: dict[int, frozenset[int]] = {}
        self._wanted = {hash(name) for library in site.libraries for name in library.binary.undefined}
        self._providers: dict[int, list[Library]] = {}
        for library in visible:
            for symbol in self._defined(library):
                self._providers.setdefault(symbol, []).append(library)
        self.loaded_by_torch = self._of_torch(visible)
        self._loaded_by_python = [python, *self._closure(python, {})[0].values()] if python else []
        for library in visible[:1]:
            self._loaded_by_python += filter(None, (loader.find(name, library) for name in _OF_PYTHON))

    def _of_torch(self, visible: list[Library]) -> dict[str, Library]:
        """What `import torch` has loaded by the time that an extension is, by name."""
        own = [each for each in visible if re.search(r"-packages/torch/lib/[^/]+$", each.path)]
        # With a venv that sees its base's packages, the first torch is the one that is imported.
        own = [each for each in own if posixpath.dirname(each.path) == posixpath.dirname(own[0].path)]
        by_name = {posixpath.basename(each.path): each for each in own}
        loaded = dict(by_name)
        for library in own:
            loaded = {**self._closure(library, loaded)[0], **loaded}
        return loaded

    def _defined(self, library: Library) -> frozenset[int]:
        if id(library.binary) not in self._exports:
            self._exports[id(library.binary)] = frozenset(self._wanted.intersection(library.binary.defined))
        return self._exports[id(library.binary)]

    def opens(self, name: str, requester: Library) -> Library | None:
        """What dlopen would give the library, in a process that has imported torch."""
        return self.loaded_by_torch.get(name) or self._loader.find(name, requester)

    def uses_gpu(self, library: Library) -> bool:
        return any(map(GPU_LIBRARY.match, library.binary.linkage.needed if library.binary.linkage else ()))

    def versions_of(self, stem: str) -> list[str]:
        """The names under which the venv has a library, such as libcudart.so.12 for `libcudart`."""
        return sorted(name for name in self._installed if name.startswith(f"{stem}.so."))

    def _closure(self, library: Library, preloaded: Mapping[str, Library]) -> tuple[dict[str, Library], list[str]]:
        """All that loading it loads, by the name that was asked for, and the names that cannot be found."""
        loaded: dict[str, Library] = {}
        missing = []
        pending: list[tuple[Library, list[str]]] = [(library, [])]
        for requester, inherited in pending:
            if not requester.binary.linkage:
                continue
            for name in requester.binary.linkage.needed:
                if name in loaded or name in missing:
                    continue
                found = (
                    preloaded.get(name) or self._loader.find(name, requester, inherited) or self._installed.get(name)
                )
                if found:
                    loaded[name] = found
                    pending.append((found, [*self._loader.rpath(requester), *inherited]))
                else:
                    missing.append(name)
        return loaded, missing

    def fault(self, library: Library) -> LinkFault | None:
        assert library.binary.linkage
        loaded, missing = self._closure(library, {})
        if any(name.startswith(_OF_TORCH) for name in loaded) and "-packages/torch/" not in library.path:
            loaded, missing = self._closure(library, self.loaded_by_torch)

        own = [name for name in missing if name in library.binary.linkage.needed and not DRIVER.match(name)]
        of_gpu = any(map(GPU_LIBRARY.match, own))
        if any(map(_OPTIONAL.match, missing)) and not of_gpu:
            return None
        if own:
            return LinkFault("libraries", of_gpu, missing=tuple(own))

        lacking = [
            (version, name)
            for name, version in library.binary.linkage.version_needs
            if name in loaded and (has := loaded[name].binary.linkage) and has.versions and version not in has.versions
        ]
        if lacking:
            version, name = max(lacking, key=lambda pair: versions.parse(pair[0].rpartition("_")[2]))
            kind = "glibc" if version.startswith(("GLIBC", "CXXABI", "GCC")) else "symbols"
            return LinkFault(kind, True, version=version, provider=loaded[name])
        if all(map(DRIVER.match, missing)):
            return self._symbol_fault(library, loaded, without_driver=bool(missing))
        return None

    def _symbol_fault(self, library: Library, loaded: Mapping[str, Library], without_driver: bool) -> LinkFault | None:
        exports = [self._defined(each) for each in (*loaded.values(), *self._loaded_by_python)]
        of_driver = re.compile(rb"cu[A-Z]|nvml" if without_driver else rb"cu[A-Z]")

        def is_defined(name: bytes) -> bool:
            symbol = hash(name)
            if name.startswith(_PYTHON_SYMBOLS) or of_driver.match(name) or any(symbol in each for each in exports):
                return True
            # Its package may have loaded another library for all to see, but not a second one of the same name.
            others = (each.binary.linkage for each in self._providers.get(symbol, ()))
            return any(each and each.soname not in loaded for each in others)

        absent = sorted(name.decode(errors="replace") for name in library.binary.undefined if not is_defined(name))
        # Without torch in the venv, nothing can call a bridge to torch's stable interface.
        if not absent or (not self.loaded_by_torch and all(name.startswith("aoti_torch_") for name in absent)):
            return None
        # A plugin may be given symbols by whichever program loads it. Python's extensions have only their own.
        entry_point = b"PyInit_" + posixpath.basename(library.path).partition(".")[0].encode(errors="replace")
        certain = hash(entry_point) in library.binary.defined or any(map(GPU_LIBRARY.match, loaded))
        return LinkFault("symbols", certain, undefined=tuple(absent), provider=self._expected_in(absent[0], loaded))

    def _expected_in(self, symbol: str, loaded: Mapping[str, Library]) -> Library | None:
        """C libraries begin their symbols with their own name: ncclCommShrink belongs in libnccl."""
        stems = {name.removeprefix("lib").partition(".")[0].lower().replace("cudart", "cuda"): name for name in loaded}
        fitting = [stem for stem in stems if len(stem) > 2 and symbol.lstrip("_").lower().startswith(stem)]
        return loaded[stems[max(fitting, key=len)]] if fitting else None
