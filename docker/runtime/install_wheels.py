"""usage: install_wheels.py VENV=LOCK...

Installs each lock's wheels under /out, laid out for that venv, and compiles their bytecode. A wheel that several
venvs use is stored once: its files and their bytecode are hard links, which hold within one layer.
"""

import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

OUT = "/out"


def install(venv: str, lock: str, cache: str) -> None:
    uv = ["uv", "--no-config", "--no-progress", "--cache-dir", cache]
    # The scripts of a wheel name the Python that they were installed with.
    subprocess.run([*uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, venv], check=True)
    options = ["--preview-features=pylock", "--link-mode=hardlink", "--no-build", "--no-deps"]
    subprocess.run([*uv, "pip", "install", *options, "--python", venv, "--prefix", OUT + venv, "-r", lock], check=True)
    Path(OUT + venv, ".lock").unlink(missing_ok=True)


def compile_bytecode(venv: str, compiled: dict[int, str]) -> None:
    """`compiled` has the bytecode of each source file seen so far, by its inode."""
    library = Path(OUT + venv, "lib")
    new = {}
    for source in library.rglob("*.py"):
        inode, bytecode = source.stat().st_ino, importlib.util.cache_from_source(str(source))
        if inode not in compiled:
            new[inode] = bytecode
        elif os.path.exists(compiled[inode]) and not os.path.exists(bytecode):
            Path(bytecode).parent.mkdir(exist_ok=True)
            os.link(compiled[inode], bytecode)
    # Wheels carry templates and Python 2 files that do not compile, which is no fault.
    compileall.compile_dir(library, quiet=2, workers=0, stripdir=OUT, prependdir="/")
    compiled.update(new)


def main() -> None:
    compiled: dict[int, str] = {}
    os.makedirs(OUT, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        for argument in sys.argv[1:]:
            venv, _, lock = argument.rpartition("=")
            install(venv, lock, cache)
            compile_bytecode(venv, compiled)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
