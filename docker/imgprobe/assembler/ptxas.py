"""Measures an assembler by running it, and finds the toolkits' ones."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from imgprobe import versions
from imgprobe.assembler.selection import Assembler
from imgprobe.gpus import GPUS
from imgprobe.system import toolkit
from imgprobe.system.venvs import Venv


def measure(path: str | Path) -> Assembler | None:
    """None unless the file is a ptxas that runs here."""
    path = os.path.abspath(path)
    version = re.search(r"^ptxas\b.*release [0-9.]+, V([0-9.]+)", _output(path, "--version"), re.DOTALL)
    if not version:
        return None
    names = set(re.findall(r"'(sm_\w+)'", _output(path, "--help")))
    return Assembler(path, versions.parse(version[1]), frozenset(gpu for gpu in GPUS if gpu.triton_sm in names))


def discover(venv: Venv) -> list[Assembler]:
    return [assembler for path in toolkit.programs("ptxas", venv) if (assembler := measure(path))]


def _output(path: str, flag: str) -> str:
    try:
        done = subprocess.run([path, flag], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    # The banner begins with the name that the program was called by, which for a link or a copy may be anything.
    return re.sub(r"\A.*: NVIDIA \(R\) Ptx optimizing assembler", "ptxas", done.stdout.decode(errors="replace"))
