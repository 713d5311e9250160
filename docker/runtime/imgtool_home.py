"""Gives a user with no passwd entry, or no writable home, a name and a private folder for compilers' caches.

Clusters run images as arbitrary users. Triton then cannot make ~/.triton, and torch cannot name its cache. An ENV
in the image could not differ by user, so every venv's Python imports this as it starts. It changes nothing for a user
who has a name and a home, or if IMGTOOL_KEEP_HOME is set.
"""

import os
import pwd
import stat


def _private_folder(uid: int) -> "str | None":
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm")):
        folder = os.path.join(parent, f"home-{uid}")
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            found = os.lstat(folder)
        except OSError:
            continue
        # Caches contain code, so a folder that someone else could write to will not do.
        if stat.S_ISDIR(found.st_mode) and found.st_uid == uid and not found.st_mode & 0o077:
            return folder
    return None


def _provide() -> None:
    uid = os.getuid()
    try:
        pwd.getpwuid(uid)
    except KeyError:
        os.environ.setdefault("USER", f"user{uid}")
    home = os.path.expanduser("~")
    if not os.access(home, os.W_OK | os.X_OK) and (folder := _private_folder(uid)):
        # A read-only home may still contain settings and tokens, so where there is one only the caches move.
        if home == "/" or not os.access(home, os.R_OK | os.X_OK):
            os.environ["HOME"] = folder
        os.environ.setdefault("TRITON_HOME", folder)
        os.environ.setdefault("XDG_CACHE_HOME", os.path.join(folder, ".cache"))
        os.environ.setdefault("CUDA_CACHE_PATH", os.path.join(folder, ".nv"))


if not os.environ.get("IMGTOOL_KEEP_HOME"):
    _provide()
