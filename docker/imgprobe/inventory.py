"""Run as a child: says what a Python has installed, importing none of it."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from pathlib import Path

from imgprobe import child


def _packages() -> dict[str, str]:
    """Versions by the names of the metadata folders, which survive even when a linked venv's cache is gone."""
    found: dict[str, str] = {}
    for folder in sys.path:
        for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            if match := re.fullmatch(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info", name):
                found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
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
    child.answer({"packages": _packages(), "folders": {name: path for name in modules if (path := _folder(name))}})
