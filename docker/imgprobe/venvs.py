"""Finds Python environments and says what each holds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from imgprobe import child

# Module name, and the distributions that may provide it.
LIBRARIES = {
    "torch": ("torch",),
    "triton": ("triton", "pytorch-triton"),
    "transformer_engine": ("transformer-engine",),
    "megatron.core": ("megatron-core",),
}
_USUAL_PLACES = ("/opt", "/app", "/workspace", "/venv", "/.venv", "/srv", "/home", "/root", "/usr/local")
_SEARCH_DEPTH = 3


@dataclass(frozen=True)
class Venv:
    root: str
    python: str
    packages: dict[str, str]
    folders: dict[str, str]
    """Where each module of interest lives."""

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
    return Venv(root, python, **child.ask(python, "imgprobe.inventory"))


def find(folders: Iterable[str]) -> list[str]:
    """Each folder if it is a venv, and otherwise the venvs a few levels below it."""
    found: dict[str, str] = {}
    for folder in folders:
        for root in _walk(os.path.abspath(folder), _SEARCH_DEPTH):
            found.setdefault(os.path.realpath(root), root)
    return list(found.values())


def find_in_usual_places() -> list[str]:
    on_path = [os.path.dirname(folder) for folder in os.get_exec_path()]
    return find([*filter(_is_venv, on_path), *_USUAL_PLACES])


def _is_venv(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, marker)) for marker in ("pyvenv.cfg", "conda-meta"))


def _walk(folder: str, depth: int) -> Iterator[str]:
    if _is_venv(folder):
        yield folder
    elif depth:
        try:
            names = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
        except OSError:
            return
        for name in names:
            if name not in (".cache", ".git", "node_modules", "site-packages"):
                yield from _walk(os.path.join(folder, name), depth - 1)
