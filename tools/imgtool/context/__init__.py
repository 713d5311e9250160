"""Writes a build context to a folder: within the limit on its size, and never over what imgtool did not put there."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from imgprobe import files
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.findings import Finding
from imgtool import store
from imgtool.console import readable_size

LISTING = ".imgtool-files"
_FOLDER = "folder"
# The Dockerfile copies the context's other top folders whole, and from this one only the files that it names.
_SHARED_FOLDER = "tools"
_NANOSECONDS = 10**9

# Content and whether it is executable; or a file, link or folder to copy as it is; or None for an empty folder.
Item = tuple[bytes, bool] | Path | None

MOST_BYTES = 50 * 10**9
LARGE_FILE = 100 * 10**6
_LARGE_PROJECT = 10**9
_REMEDY = "Name checkpoints and data in .dockerignore, and mount them when the image runs."


def listed(folder: Path) -> dict[str, str | None]:
    """Return what imgtool wrote here, with each file's digest. An interrupted run leaves no digests."""
    try:
        digests = json.loads((folder / LISTING).read_bytes())
        return {name: digest for name, digest in digests.items() if not {"", ".", ".."} & set(name.split("/"))}
    except (OSError, ValueError, AttributeError):
        return {}


def size(items: Iterable[Item]) -> int:
    """Return the bytes of the files that are copied from this machine."""
    return sum(item.lstat().st_size for item in items if isinstance(item, Path))


def write(items: Mapping[str, Item], folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "Pass a folder to -o.")
    try:
        _write(items, folder)
    except OSError as error:
        cause = f"The build context cannot be written: {error.filename or folder}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MachineLacks(cause, "Free some disk, or name large files in .dockerignore.") from error
        raise BadInput(cause, "Check its permissions. A file of the project can go in .dockerignore.") from error


def _write(items: Mapping[str, Item], folder: Path) -> None:
    earlier, parents = listed(folder), folders_of(items)
    _refuse_foreign_files(items, parents, earlier, folder)
    _refuse_hand_edits(earlier, folder)
    folder.mkdir(parents=True, exist_ok=True)
    # Listed before they are written, so that an interrupted run can be repeated.
    _list(dict.fromkeys([*earlier, *items]), folder)
    _remove(earlier, folder)
    needed, free = size(items.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise MachineLacks(
            f"The build context needs {needed / 10**9:.1f} GB in {folder}, and {free / 10**9:.1f} GB is free.",
            "Name large files in .dockerignore, or choose another disk with TMPDIR or with render's -o.",
        )
    for parent in sorted(parents):
        _put(None, folder / parent)
    _list({name: _put(item, folder / name) for name, item in items.items()}, folder)


def _list(digests: Mapping[str, str | None], folder: Path) -> None:
    files.write(folder / LISTING, json.dumps(digests, indent=0, sort_keys=True))


def folders_of(names: Iterable[str]) -> set[str]:
    """Return every folder above these paths."""
    found: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in found:
            found.add(name)
    return found


def _refuse_foreign_files(
    items: Mapping[str, Item], parents: set[str], earlier: Mapping[str, str | None], folder: Path
) -> None:
    known = {*earlier, *folders_of(earlier)}
    for name in sorted({*items, *parents} - known):
        path = folder / name
        is_usable_folder = path.is_dir() and not path.is_symlink() and ("/" in name or name == _SHARED_FOLDER)
        if os.path.lexists(path) and not is_usable_folder:
            raise BadInput(f"{path} exists, and imgtool did not write it.", "Give -o a new or empty folder.")


def _refuse_hand_edits(earlier: Mapping[str, str | None], folder: Path) -> None:
    edited = [name for name, digest in earlier.items() if digest and _digest(folder / name) not in (digest, None)]
    edited += sorted(name for name in folders_of(earlier) if (folder / name).is_symlink())
    if edited:
        more = f" and {len(edited) - 5} more" if len(edited) > 5 else ""
        raise BadInput(
            f"These files in {folder} were edited since imgtool wrote them: {', '.join(edited[:5])}{more}.",
            "Move the edits into the project or its config and delete those files, or give -o another folder.",
        )


def _digest(path: Path) -> str | None:
    if path.is_symlink():
        return f"link to {os.readlink(path)}"
    return store.file_digest(path) or (_FOLDER if path.exists() else None)


def _put(item: Item, path: Path) -> str | None:
    """Modes are copied into the image, where any user must be able to read, whatever this one's umask."""
    if isinstance(item, Path) and item.is_symlink():
        path.symlink_to(os.readlink(item))
    elif isinstance(item, tuple):
        path.write_bytes(item[0])
        path.chmod(0o755 if item[1] else 0o644)
    elif item is None or item.is_dir():
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    else:
        return _copy(item, path)
    return _digest(path)


def _copy(source: Path, path: Path) -> str:
    digest, status = hashlib.sha256(), source.stat()
    with source.open("rb") as original, path.open("wb") as copy:
        while chunk := original.read(2**20):
            digest.update(chunk)
            copy.write(chunk)
    path.chmod(0o755 if status.st_mode & 0o100 else 0o644)
    # BuildKit does not read a file again whose size and time it has seen. So the time's fraction of a second, which no
    # layer keeps, is taken from the content.
    time = status.st_mtime_ns // _NANOSECONDS * _NANOSECONDS + int.from_bytes(digest.digest()) % _NANOSECONDS
    os.utime(path, ns=(time, time))
    return digest.hexdigest()


def _remove(earlier: Mapping[str, str | None], folder: Path) -> None:
    for name in sorted({*earlier, *folders_of(earlier)}, reverse=True):
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            # A folder stays if it has a file of the user's.
            with contextlib.suppress(OSError):
                path.rmdir()
        elif name in earlier:
            path.unlink(missing_ok=True)


def check_size(folder: Path, files: Mapping[str, Item]) -> list[Finding]:
    # Wheels and archives that the lock names are needed, whatever their size.
    copied = (name for name in files if not re.fullmatch(r"locks/.*|sources/[^/]+/source", name))
    paths = {item for name in copied if isinstance(item := files[name], Path)}
    sizes = Counter({path: path.lstat().st_size for path in paths})
    total = sizes.total()
    large = Counter({os.path.relpath(path, folder.resolve()): x for path, x in sizes.items() if x > LARGE_FILE})
    if not large and total <= _LARGE_PROJECT:
        return []
    if large.total() < total / 2 and total > _LARGE_PROJECT:
        large = _by_top_folder(folder.resolve(), sizes)
    largest = ", ".join(f"{name} ({readable_size(size)})" for name, size in large.most_common(5))
    if total > MOST_BYTES:
        cause = f"The project's files come to {readable_size(total)}, and the limit is {readable_size(MOST_BYTES)}."
        raise BadInput(f"{cause} The largest: {largest}.", _REMEDY)
    message = f"Every build copies {readable_size(total)} of the project's files. The largest: {largest}."
    evidence = {"bytes": total, "largest": dict(large.most_common(5))}
    return [Finding("check.large-files", "warn", None, "read", str(folder.resolve()), message, _REMEDY, evidence)]


def _by_top_folder(root: Path, sizes: Mapping[Path, int]) -> Counter[str]:
    found: Counter[str] = Counter()
    for path, size in sizes.items():
        top, slash, _ = os.path.relpath(path, root).partition("/")
        found[top + slash] += size
    return found
