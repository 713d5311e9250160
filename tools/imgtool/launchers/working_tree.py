"""Mounts the working tree over an image's copy of the project, so that an edit needs no build.

An editable package's extensions and generated modules lie among its sources, and only the image has them. So a folder
with such files is replaced by one that contains them, and a link to each of the working tree's other entries.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from imgtool.engine.daemon import Daemon, Image
from imgtool.launchers.user_container import Mount
from imgtool.project import history
from imgtool.project.image_inputs import ImageInputs

_TREE = "/.imgtool-tree"
_BUILT = "/.imgtool-built"


def mounted(daemon: Daemon, image: Image, inputs: ImageInputs) -> tuple[list[Mount], dict[str, str]]:
    """Return the mounts, and the environment variables that they need."""
    mounts, search_path = [], []
    built = _built_modules(daemon, image, inputs)
    for target, source in inputs.folders.items():
        tree, own = Path(source), built / target.lstrip("/")
        mounts.append(Mount(tree, target))
        if not own.is_dir():
            continue
        mounts.append(Mount(tree, _TREE + target))
        for entry in sorted(own.iterdir()):
            if entry.is_dir() and (tree / entry.name).is_dir():
                mounts += _overlaid(entry, tree / entry.name, f"{target}/{entry.name}")
            else:
                # The project's top folder must stay the real one, since programs write there.
                search_path.append(_BUILT + target)
    # uv would find the packages' files changed, and try to install them again.
    env = {"UV_NO_SYNC": "1"}
    if search_path:
        mounts.append(Mount(built, _BUILT, read_only=True))
        env["PYTHONPATH"] = ":".join(filter(None, [*dict.fromkeys(search_path), image.env.get("PYTHONPATH")]))
    return mounts, env


def _overlaid(own: Path, tree: Path, target: str) -> list[Mount]:
    """Replace only the highest folders that have something which the tree lacks."""
    entries = [each for each in sorted(own.iterdir()) if not each.is_symlink()]
    if all(each.is_dir() and (tree / each.name).is_dir() for each in entries):
        return [mount for each in entries for mount in _overlaid(each, tree / each.name, f"{target}/{each.name}")]
    _link_to_tree(own, tree, _TREE + target)
    # What was written there would be lost.
    return [Mount(own, target, read_only=True)]


def _link_to_tree(own: Path, tree: Path, in_container: str) -> None:
    names = set(os.listdir(tree)) if tree.is_dir() else set()
    for entry in own.iterdir():
        if entry.is_symlink() and entry.name not in names:
            entry.unlink()
        elif entry.is_dir() and not entry.is_symlink():
            _link_to_tree(entry, tree / entry.name, f"{in_container}/{entry.name}")
    for name in names - set(os.listdir(own)):
        (own / name).symlink_to(f"{in_container}/{name}")


def _built_modules(daemon: Daemon, image: Image, inputs: ImageInputs) -> Path:
    """Return a folder with the modules and libraries that the build put among the project's files."""
    folder = history.folder_of(image.id) / "built-modules"
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (unfinished := Path(scratch, "modules")).mkdir()
            _copy_out(daemon, image, inputs, inputs.folders if inputs.adds_to_project else (), unfinished)
            unfinished.rename(folder)
    return folder


def _copy_out(daemon: Daemon, image: Image, inputs: ImageInputs, folders: Iterable[str], top: Path) -> None:
    for folder in folders:
        for path, content in daemon.files_in(image, folder):
            is_code = {".py", ".so"} & set(PurePosixPath(path).suffixes) and not path.endswith(".pyc")
            if is_code and path not in inputs.project_files:
                copy = top / path.lstrip("/")
                copy.parent.mkdir(parents=True, exist_ok=True)
                with copy.open("wb") as file:
                    shutil.copyfileobj(content, file)
