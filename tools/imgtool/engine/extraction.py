"""Copies an image's files into a folder, running none of it."""

import os
import shutil
import tarfile
from collections.abc import Iterable

from imgtool.engine.streams import read_tar


def unpack(chunks: Iterable[bytes], folder: str) -> None:
    """Links keep their text, so the folder may be read only by code that resolves them inside it."""
    top = os.path.realpath(folder)
    with read_tar(chunks) as archive:
        for member in archive:
            if path := _inside(top, member.name):
                _write(archive, member, path, top)


def _inside(top: str, name: str) -> str | None:
    """tarfile's own filters refuse absolute links, of which every image has many."""
    path = os.path.normpath(os.path.join(top, name.lstrip("/")))
    parent = os.path.dirname(path)
    return path if path.startswith(f"{top}/") and os.path.realpath(parent) == parent else None


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, top: str) -> None:
    if os.path.lexists(path):
        return
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        if (source := _inside(top, member.linkname)) and os.path.lexists(source):
            os.link(source, path, follow_symlinks=False)
    elif member.isdir():
        os.mkdir(path)
        os.chmod(path, member.mode & 0o755 | 0o700)
    elif member.isfile() and (content := archive.extractfile(member)):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, 2**20)
