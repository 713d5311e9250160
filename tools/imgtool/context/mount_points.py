"""The files and folders that exist in the user's tree only so that a container can have something mounted on them.

Docker would create them as root, and leave them. Removing one undoes the mount in every container, so each run holds a
shared lock on those that it uses, and the last removes them. They are known by a mark and not from a record, so that a
later run removes those that a power failure left.
"""

import contextlib
import fcntl
import os
import resource
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from imgprobe.errors import BadInput, MachineLacks
from imgtool import store

# Runs take turns to prepare what they mount.
TURN = "mount points"
# To this machine's Python, a module with this text is as absent as it was before. A folder's mark is its sticky bit.
_TEXT = b'raise ModuleNotFoundError("Only the image has this file. imgtool removes it when the container ends.")\n'


def is_marked(path: Path) -> bool:
    try:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return status.st_mode & (stat.S_ISVTX | stat.S_IWOTH) == stat.S_ISVTX
        return stat.S_ISREG(status.st_mode) and status.st_size == len(_TEXT) and path.read_bytes() == _TEXT
    except OSError:
        return False


@contextlib.contextmanager
def held(is_folder: Mapping[Path, bool]) -> Iterator[None]:
    """Make these paths exist during the block. Each must come after its parent."""
    _allow_open_files(len(is_folder))
    try:
        with contextlib.ExitStack() as locks:
            with store.turn(TURN):
                for path, folder in is_folder.items():
                    create(path, folder)
                    if is_marked(path):
                        locks.callback(os.close, lock := os.open(path, os.O_RDONLY))
                        fcntl.flock(lock, fcntl.LOCK_SH)
            yield
    finally:
        release(is_folder)


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft + count, hard))


def create(path: Path, folder: bool) -> None:
    if path.exists():
        if path.is_dir() != folder:
            kind = "folder" if folder else "file"
            raise BadInput(f"The container needs a {kind} at {path}, which is not one.", "Move it away.")
        return
    try:
        if folder:
            path.mkdir()
            path.chmod(path.stat().st_mode & ~stat.S_IWOTH | stat.S_ISVTX)
        else:
            with path.open("xb") as file:
                file.write(_TEXT)
    except OSError as error:
        cause = f"{path} cannot be created, and the container needs it as a mount point: {error.strerror}."
        raise MachineLacks(cause, "Run from a checkout that you can write to.") from error


def release(paths: Iterable[Path]) -> None:
    """Remove those that no run holds. What has been written to is the user's, and stays."""
    with store.turn(TURN):
        for path in filter(is_marked, sorted(paths, reverse=True)):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                # NFS gives an exclusive lock only on a file that is open for writing.
                stack.callback(os.close, lock := os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if path.is_dir():
                    path.chmod(path.stat().st_mode & ~stat.S_ISVTX)
                    path.rmdir()
                else:
                    path.unlink()
