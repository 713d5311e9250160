"""Run as a child: says what a Python has installed, importing none of it."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from imgprobe.system import child

_TRITON_PTXAS = "backends/nvidia/bin/ptxas"


def _metadata_folders() -> Iterator[tuple[Path, str, str]]:
    """Each metadata folder, with the name and version in its own name, which survives the loss of uv's cache."""
    for folder in filter(os.path.isdir, sys.path):
        for name in sorted(os.listdir(folder)):
            if match := re.fullmatch(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info", name):
                yield Path(folder, name), re.sub(r"[_.]+", "-", match[1]).lower(), match[2]


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for _, name, version in _metadata_folders():
        found.setdefault(name, version)
    return found


def _tritons() -> dict[str, dict[str, str]]:
    """Every package that is laid out as Triton is, whatever its name, and even if another package vendors it."""
    found: dict[str, dict[str, str]] = {}
    for metadata, name, version in _metadata_folders():
        with contextlib.suppress(OSError):
            for row in (metadata / "RECORD").read_text(errors="replace").splitlines():
                package, is_ptxas, _ = row.partition(f"/{_TRITON_PTXAS}")
                if is_ptxas and os.path.isdir(folder := metadata.parent / package):
                    details = {"folder": str(folder), "distribution": name, "version": version}
                    found.setdefault(package.replace("/", "."), details)
    # An editable install's RECORD does not list the package's files.
    for site in sys.path:
        for ptxas in sorted(glob.glob(f"*/{_TRITON_PTXAS}*", root_dir=site)):
            module = ptxas.partition("/")[0]
            found.setdefault(module, {"folder": os.path.join(site, module), "distribution": module, "version": ""})
    return found


def _folder(module: str) -> str | None:
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    for location in (spec.submodule_search_locations if spec else None) or ():
        if Path(location, *rest).is_dir():
            return str(Path(location, *rest))
    return None


if __name__ == "__main__":
    modules = ("torch", "triton", "transformer_engine", "megatron.core", "nvidia")
    folders = {name: path for name in modules if (path := _folder(name))}
    child.answer({"packages": _packages(), "folders": folders, "tritons": _tritons()})
