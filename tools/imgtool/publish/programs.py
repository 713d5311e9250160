"""Runs the programs that write image files, and says how to get one that is missing."""

import logging
import shlex
import shutil
import subprocess
from pathlib import Path

from imgprobe.errors import MachineLacks

_COMMANDS = logging.getLogger("imgtool.commands")
_SQUASHFS_TOOLS = "squashfs-tools 4.5 or later, with `apt install squashfs-tools` or from conda-forge"
_SOURCES = {
    "mksquashfs": _SQUASHFS_TOOLS,
    "unsquashfs": _SQUASHFS_TOOLS,
    "apptainer": "Apptainer, with `conda install -c conda-forge apptainer` or from apptainer.org",
}


def require(*names: str) -> None:
    for name in names:
        if not shutil.which(name):
            raise MachineLacks(f"The export needs `{name}`, which is not on PATH.", how_to_get(name))


def how_to_get(name: str) -> str:
    return f"Install {_SOURCES[name]}. conda-forge's needs no root."


def logged(*words: str | Path) -> list[str]:
    command = [str(word) for word in words]
    _COMMANDS.info("%s", shlex.join(command))
    return command


def attempt(*words: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(logged(*words), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def run(*words: str | Path) -> str:
    done = attempt(*words)
    if done.returncode:
        raise failure(str(words[0]), done.stderr)
    return done.stdout


def failure(name: str, output: str) -> MachineLacks:
    said = " ".join(output.strip().splitlines()[-3:]) or "It printed nothing."
    return MachineLacks(f"{name} failed: {said}", "Check that the disk has room, and export again.")
