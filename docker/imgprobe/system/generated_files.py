"""Runs in an image, and writes a tar archive of what its build put among the project's files.

Its argument is a JSON file with the project's `folders`, and the paths of the files that were `copied` into them.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import sys
import tarfile
from collections.abc import Iterable, Set
from pathlib import Path
from typing import IO

FILES = "files"
# A venv is too large for the archive, which has only its path and a digest of its contents.
VENVS = "venvs.json"


def pack(folders: Iterable[str], copied: Set[str], output: IO[bytes]) -> None:
    venvs = {}
    # A link cannot be mounted, so it becomes the file that it names.
    with tarfile.open(fileobj=output, mode="w|", dereference=True) as archive:
        for top in folders:
            for folder, below, names in os.walk(top):
                below[:] = [name for name in below if name not in (".git", "__pycache__")]
                generated = [path for name in names if (path := os.path.join(folder, name)) not in copied]
                if folder != top and os.path.join(folder, "pyvenv.cfg") in generated:
                    venvs[folder] = _digest(folder)
                    below.clear()
                else:
                    for path in filter(os.path.isfile, generated):
                        archive.add(path, FILES + path)
        listing = json.dumps(venvs).encode()
        member = tarfile.TarInfo(VENVS)
        member.size = len(listing)
        archive.addfile(member, io.BytesIO(listing))


def _digest(venv: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(venv).rglob("*")):
        status = path.lstat()
        link = os.readlink(path) if path.is_symlink() else None
        digest.update(repr((str(path), status.st_mode, status.st_uid, status.st_gid, link)).encode())
        if not link and path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
    return digest.hexdigest()


if __name__ == "__main__":
    asked = json.loads(Path(sys.argv[1]).read_bytes())
    pack(asked["folders"], set(asked["copied"]), sys.stdout.buffer)
