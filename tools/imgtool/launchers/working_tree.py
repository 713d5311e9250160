"""Mounts the working tree over an image's copy of the project, so that an edit needs no build.

That hides what only the image has there: an editable package's extensions and generated modules, the output of `final`
steps, and a venv inside the project's folder. Each is mounted again, read-only, at its own path inside the tree.
"""

import contextlib
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from imgprobe import files
from imgprobe.errors import ToolError
from imgprobe.system import generated_files
from imgtool import resources, store
from imgtool.console import note
from imgtool.context import mount_points
from imgtool.engine.daemon import VENV_VOLUME, Daemon, Image
from imgtool.launchers import bootstrap, in_docker
from imgtool.launchers.user_container import Mount
from imgtool.store import history
from imgtool.store.image_inputs import ImageInputs

# A generated folder with more entries than this is one mount. A smaller one is a real folder, which can be written to.
_MOST_MOUNTS = 64
_GIT_EXCLUDES = "/.imgtool-git-excludes"


def mounted(daemon: Daemon, image: Image, inputs: ImageInputs, project: Path) -> tuple[list[Mount], dict[str, str]]:
    """Return the mounts, and the environment variables that they need."""
    kept = _copied_out(daemon, image, inputs)
    mounts = []
    for target, source in inputs.folders.items():
        mounts += [tree := Mount(Path(source), target), *protected_venvs(tree)]
    with store.turn(mount_points.TURN):
        for target, source in inputs.folders.items():
            mounts += generated(kept / generated_files.FILES / target.lstrip("/"), Path(source), target)
    mounts += _venv_volumes(daemon, image, json.loads((kept / generated_files.VENVS).read_bytes()), project)
    # uv would find the packages' files changed, and try to install them again.
    env = {"UV_NO_SYNC": "1"}
    if (kept / "git-excludes").stat().st_size and "GIT_CONFIG_COUNT" not in image.env:
        mounts.append(Mount(kept / "git-excludes", _GIT_EXCLUDES, read_only=True))
        env |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.excludesFile", "GIT_CONFIG_VALUE_0": _GIT_EXCLUDES}
    return mounts, env


def protected_venvs(mount: Mount, depth: int = 64) -> list[Mount]:
    """Return a read-only mount for each venv or conda environment of this machine that is below a mounted folder."""
    top = Path(mount.source)
    venvs = () if mount.read_only else _venvs_below(top, depth)
    return [Mount(venv, f"{mount.target}/{venv.relative_to(top)}", read_only=True) for venv in venvs]


def _venvs_below(folder: Path, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name == ".git" or not entry.is_dir(follow_symlinks=False):
                continue
            if any(os.path.exists(f"{entry.path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
                yield Path(entry.path)
            # A folder with two links has no folders in it, which spares reading a data set's files.
            elif depth > 1 and entry.stat().st_nlink != 2:
                yield from _venvs_below(Path(entry.path), depth - 1)


def generated(own: Path, tree: Path, target: str) -> Iterator[Mount]:
    """Yield a mount for each of the image's files in `own` that the tree lacks."""
    for entry in sorted(own.glob("*")):
        theirs, mount = tree / entry.name, Mount(entry, f"{target}/{entry.name}", read_only=True)
        is_absent = not os.path.lexists(theirs) or mount_points.is_marked(theirs)
        if not is_absent and (theirs.is_symlink() or theirs.is_dir() != entry.is_dir()):
            continue
        if not entry.is_dir():
            # A library that was compiled on this machine is linked against this machine's packages.
            if is_absent or ".so" in entry.suffixes:
                yield mount
        elif is_absent and sum(1 for _ in entry.rglob("*")) > _MOST_MOUNTS:
            yield mount
        else:
            yield from generated(entry, theirs, mount.target)


def _copied_out(daemon: Daemon, image: Image, inputs: ImageInputs) -> Path:
    """Return a folder with what the build generated. It is written once for each image, and then never changes."""
    folder = history.folder_of(image.id) / "generated"
    with store.turn(image.id):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _copy_out(daemon, image, inputs, unfinished := Path(scratch, "generated"))
                (unfinished / "git-excludes").write_bytes(os.fsencode(_git_excludes(unfinished, list(inputs.folders))))
                unfinished.rename(folder)
    return folder


def _copy_out(daemon: Daemon, image: Image, inputs: ImageInputs, folder: Path) -> None:
    asked = json.dumps({"folders": list(inputs.folders), "copied": list(inputs.project_files)}).encode()
    volumes = {in_docker.FOLDER: {**resources.probe_sources(), "asked.json": asked}}
    code = in_docker.code_to_run(generated_files.__name__)
    command = bootstrap.in_any_python(code, [f"{in_docker.FOLDER}/asked.json"], "It has no Python.")
    said = bytearray()
    with tempfile.TemporaryFile(dir=folder.parent) as packed:
        with daemon.container(image, command, user="0", volumes=volumes) as container:
            container.start()
            if container.follow(packed.write, said.extend):
                cause = "".join(said.decode(errors="replace").splitlines()[-1:])
                raise ToolError(f"The project's folder in {image.title} cannot be read: {cause}", "Build it again.")
        packed.seek(0)
        with tarfile.open(fileobj=packed) as archive:
            archive.extractall(folder, filter="data")


def _git_excludes(kept: Path, targets: Sequence[str]) -> str:
    """These keep `git add --all` and `git clean` in the container away from the image's files."""
    paths = [Path(venv) for venv in json.loads((kept / generated_files.VENVS).read_bytes())]
    top = kept / generated_files.FILES
    paths += ["/" / path.relative_to(top) for path in top.rglob("*") if path.is_file()]
    names = (str(path.relative_to(target)) for target in targets for path in paths if path.is_relative_to(target))
    return "".join("/" + re.sub(r"([\\*?\[ ])", r"\\\1", name) + "\n" for name in names if "\n" not in name)


def _venv_volumes(daemon: Daemon, image: Image, digests: Mapping[str, str], project: Path) -> list[Mount]:
    """Only a volume can show a part of an image below a mount. Images with the same venv share one."""
    if not digests:
        return []
    prefix = f"{VENV_VOLUME}{history.key(project)}-"
    mounts = {prefix + digest[:16]: path for path, digest in digests.items()}
    records = store.cache_folder("venv-volumes")
    with store.turn(prefix):
        for name, created in daemon.volumes(prefix).items():
            # One with no record may be a copy that was cut short. Docker keeps one that a container uses.
            if not (store.read(records / name) == created and name in mounts) and daemon.remove_volume(name):
                (records / name).unlink(missing_ok=True)
        for name in mounts.keys() - daemon.volumes(prefix).keys():
            note(f"Copying the image's {mounts[name]} to a volume, since the working tree would hide it.")
            # Docker fills a new volume with what the image has at its path.
            host = {"mounts": [Mount(name, mounts[name]).for_api()]}
            daemon.run(image, ["/bin/sh", "-c", ":"], note, host=host)
            files.write(records / name, daemon.volumes(prefix)[name])
    return [Mount(name, path, read_only=True) for name, path in mounts.items()]
