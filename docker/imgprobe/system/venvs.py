"""Finds Python environments and says what each contains."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from imgprobe.system import child

# Module name, and the distributions that may provide it.
LIBRARIES = {
    "torch": ("torch",),
    "triton": ("triton", "pytorch-triton"),
    "transformer_engine": ("transformer-engine",),
    "megatron.core": ("megatron-core",),
}
_USUAL_PLACES = ("/opt", "/app", "/workspace", "/venv", "/.venv", "/srv", "/home", "/root", "/usr/local")
_SEARCH_DEPTH = 3
_DEEP_SEARCH = 8
_PASSED_OVER = {".cache", ".git", "node_modules", "site-packages", "dist-packages", "pkgs"}
_PASSED_OVER |= {"/proc", "/sys", "/dev", "/usr/include", "/usr/lib", "/usr/share"}


@dataclass(frozen=True)
class Venv:
    root: str
    python: str
    packages: Mapping[str, str]
    folders: dict[str, str]
    """Where each module of interest lives."""
    tritons: dict[str, dict[str, str]] = field(default_factory=dict)
    """The folder, distribution and version of each module that bundles a ptxas as Triton does."""

    def version(self, library: str) -> str | None:
        return next((self.packages[name] for name in LIBRARIES[library] if name in self.packages), None)

    def has(self, library: str) -> bool:
        """Installed, or importable from a source tree. A folder that an uninstall left behind is neither."""
        folder = self.folders.get(library)
        return bool(self.version(library) or (folder and os.path.lexists(Path(folder, "__init__.py"))))

    def nvidia_files(self, pattern: str) -> list[Path]:
        """Files of NVIDIA's wheels, by a pattern under `nvidia/`, with the newest CUDA's layout first."""
        folder = self.folders.get("nvidia")
        found = sorted(Path(folder).glob(pattern)) if folder else []
        return sorted(found, key=lambda path: "/nvidia/cuda_" in str(path))


def inspect(root: str, python: str | None = None) -> Venv:
    """Raises ChildFailed if the environment's Python does not run."""
    python = python or os.path.join(root, "bin", "python")
    return Venv(root, python, **child.ask(python, "imgprobe.system.inventory"))


def find(folders: Iterable[str], depth: int = _SEARCH_DEPTH) -> list[str]:
    """Each folder if it is a venv, and otherwise the venvs a few levels below it."""
    found: dict[str, str] = {}
    for folder in folders:
        for root in _walk(os.path.abspath(folder), depth):
            found.setdefault(os.path.realpath(root), root)
    return list(found.values())


def search(everywhere: bool) -> dict[str, str | None]:
    """Each environment of this machine or image by its root, with its Python where that is not bin/python.

    Searching everywhere suits a container. On a cluster's node it could wander into a shared file system.
    """
    on_path = [os.path.dirname(folder) for folder in os.get_exec_path()]
    found: dict[str, str | None] = {}
    # The system's own come first, since a venv may see their packages.
    for python in (os.path.realpath(sys.executable), "/usr/local/bin/python3", "/usr/bin/python3"):
        if os.path.isfile(python):
            found.setdefault(os.path.dirname(os.path.dirname(os.path.realpath(python))), os.path.realpath(python))
    places, depth = (["/"], _DEEP_SEARCH) if everywhere else (list(_USUAL_PLACES), _SEARCH_DEPTH)
    return {**found, **dict.fromkeys(find([*filter(_is_venv, on_path), *places], depth))}


def inspect_all(
    named: Sequence[str], others: Mapping[str, str | None], on_broken: Callable[[str, str], None]
) -> list[Venv]:
    """Returns every named venv, and those others that have one of the libraries, since a search finds tools too."""
    known = {os.path.realpath(root) for root in named}
    candidates = {root: python for root, python in others.items() if os.path.realpath(root) not in known}
    found = []
    for root, python in {**candidates, **dict.fromkeys(named)}.items():
        try:
            venv = inspect(root, python)
        except child.ChildFailed as error:
            if root in named or any(
                any(Path(root).glob(f"lib/*/site-packages/{name}")) for name in ("torch", "triton")
            ):
                on_broken(root, str(error))
            continue
        if root in named or venv.tritons or any(map(venv.has, LIBRARIES)):
            found.append(venv)
    return found


def _is_venv(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, marker)) for marker in ("pyvenv.cfg", "conda-meta"))


def _walk(folder: str, depth: int, descend: bool = True) -> Iterator[str]:
    if _is_venv(folder):
        yield folder
        # conda keeps its other environments inside the first.
        yield from _walk(os.path.join(folder, "envs"), 1)
    elif depth and descend:
        try:
            entries = sorted((entry for entry in os.scandir(folder) if entry.is_dir()), key=lambda entry: entry.name)
        except OSError:
            return
        for entry in entries:
            if not {entry.name, entry.path} & _PASSED_OVER:
                yield from _walk(entry.path, depth - 1, not entry.is_symlink())
