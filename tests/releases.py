"""The files and the code of the release that today's imgtool must stay compatible with."""

import json
import tarfile
from pathlib import Path

import pytest

from helpers import CHECKOUT, run

FILES = Path(__file__).with_name("released") / "0.1.0"
_COMMIT = "8d72d4f"


def read_json(name):
    return json.loads((FILES / name).read_text())


def extract_code(folder):
    """Returns the release's `docker` folder, which contains its imgprobe."""
    archive = folder / "released.tar"
    if run("git", "-C", CHECKOUT, "archive", "--output", archive, _COMMIT, "docker").status:
        pytest.skip(f"needs a clone whose history has the commit {_COMMIT}")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder / "docker"
