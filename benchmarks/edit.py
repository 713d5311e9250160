"""Times `imgtool build` with its verification, after an edit and after a small package's change.

    tools/dev python benchmarks/edit.py

The project has the megatron stack's packages, with Transformer Engine's extension, and a package of its own. The
benchmark uses the current Docker daemon and its cache, so the first build is not a cold one.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import tomlkit
import tomllib

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers import ALL, CHECKOUT, IMGTOOL, docker, lock, run, write_files

TAG = "imgtool-benchmark-edit"


def write_project(folder, small):
    stack = CHECKOUT / "docker/stacks/megatron"
    document = tomllib.loads((stack / "pyproject.toml").read_text())
    document["project"].update(name="trainer", dependencies=[*document["project"]["dependencies"], small])
    pins = re.findall(r"^[\w.-]+==\S+", (stack / "requirements.txt").read_text(), re.MULTILINE)
    document["tool"]["uv"]["constraint-dependencies"] = [each for each in pins if not each.startswith("six==")]
    document["build-system"] = {"requires": ["hatchling"], "build-backend": "hatchling.build"}
    lock(write_files(folder, {"pyproject.toml": tomlkit.dumps(document)}))


def build(folder, measure):
    started = time.monotonic()
    result = run(*IMGTOOL, "build", "-C", folder, "--arch", ALL, "--tag", TAG, "--json", check=True)
    seconds, built = time.monotonic() - started, re.findall(r"Built in (\d+) s", result.stderr) or [0]
    reused = sum(bool(each["evidence"].get("reused")) for each in result.findings())
    print(f"{measure:28} {seconds:6.1f} s, of which {built[0]} s in BuildKit; {reused} results reused", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = write_files(Path(name), {"src/trainer/__init__.py": "import torch\n"})
        write_project(folder, "six==1.16.0")
        build(folder, "the first build")
        write_files(folder, {"src/trainer/__init__.py": "import torch\nEDITED = True\n"})
        build(folder, "the source edited")
        write_project(folder, "six==1.17.0")
        build(folder, "one small package changed")
        build(folder, "nothing changed")
    docker("rmi", TAG)


if __name__ == "__main__":
    main()
