"""Runs the programs that write image files, and says how to get one that is missing."""

import re
import signal
import subprocess
from pathlib import Path

from imgprobe.errors import MachineLacks
from imgtool import process

_SQUASHFS_TOOLS = "squashfs-tools 4.5 or later, with `apt install squashfs-tools` or from conda-forge"
_SOURCES = {
    "mksquashfs": _SQUASHFS_TOOLS,
    "unsquashfs": _SQUASHFS_TOOLS,
    "apptainer": "Apptainer, with `conda install -c conda-forge apptainer` or from apptainer.org",
}


def version(name: str, option: str) -> str:
    """Return the first line that the program prints for this option. Raise if it is missing or cannot start."""
    done = attempt(name, option)
    # Some releases of unsquashfs exit with 1 after printing their version.
    if done.returncode and "version" not in done.stdout:
        raise MachineLacks(f"`{name}` cannot start: {_last_words(done.stderr)}", how_to_get(name))
    return done.stdout.partition("\n")[0]


def how_to_get(name: str) -> str:
    return f"Install {_SOURCES[name]}. conda-forge's needs no root."


def attempt(name: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return process.run(name, *arguments, remedy=how_to_get(name))


def run(name: str, *arguments: str | Path) -> str:
    done = attempt(name, *arguments)
    if done.returncode:
        raise failure(name, done.returncode, done.stderr)
    return done.stdout


def failure(name: str, status: int, output: str, suspect: str | None = None) -> MachineLacks:
    """`suspect` is a setting of the user's that the program was given."""
    if re.search(r"no space left|quota exceeded|file too large", output, re.IGNORECASE):
        step = "Free disk space there, or write the file to another disk."
    elif status == -signal.SIGKILL:
        step = "It was killed, probably for lack of memory. Export on a machine with more."
    elif suspect:
        step = f"Check {suspect}, or unset it."
    else:
        step = f"--verbose shows its command. If the program is at fault: {how_to_get(name)}"
    return MachineLacks(f"{name} failed: {_last_words(output)}", step)


def _last_words(output: str) -> str:
    return " ".join(output.strip().splitlines()[-3:]) or "It printed nothing."
