"""Runs a user's command in the project's image with the working tree mounted, or in a venv of this machine."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgprobe.errors import BadInput
from imgtool.console import note
from imgtool.engine.daemon import Daemon, Image, connect
from imgtool.launchers import user_container, working_tree
from imgtool.launchers.user_container import ContainerSettings, Mount
from imgtool.registry import pull
from imgtool.store import history, image_inputs

SHELL = ("/bin/sh", "-c", "if command -v bash >/dev/null; then exec bash; fi; exec sh")
# The working tree is mounted here if the image has no copy of it, as that of a built-in stack has not.
_WORKSPACE = "/workspace"
# A volume may be a large data set, so it is searched for venvs only this far down.
_VOLUME_DEPTH = 2


@dataclass(frozen=True)
class Place:
    image: str | None
    venv: Path | None
    folder: Path
    variables: Sequence[str] = ()
    volumes: Sequence[str] = ()
    network: str | None = None

    def __post_init__(self) -> None:
        if self.venv and self.image is not None:
            cause = f"Both the image {self.image} and the venv {self.venv} were named."
            raise BadInput(cause, "Leave out one of them.")
        if self.venv and self.volumes:
            raise BadInput("--venv runs with no container, so nothing can be mounted.", "Leave out --volume.")
        if self.venv and self.network not in (None, "host"):
            raise BadInput("--venv runs with no container, on this machine's network.", "Leave out --network.")


def run(place: Place, words: Sequence[str], gpus: int | None = None) -> int:
    """Return the command's exit status. In a venv, the command replaces this process."""
    if place.venv:
        if not words or gpus:
            raise BadInput("--venv needs a command, and takes no --gpus.", "Write `--venv DIR -- python train.py`.")
        # Python ignores this signal, and the command would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            os.execvpe(words[0], list(words), venv_environment(place.venv, place.variables))
        except OSError as error:
            raise BadInput(f"{words[0]} cannot be run: {error.strerror}.", "Check the command after `--`.") from None
    with connect() as daemon:
        gpu_flags = user_container.gpu_flags(daemon, gpus, note)
        with prepared(daemon, place) as (image, settings):
            return user_container.run(daemon, image, settings, gpu_flags, words)


def venv_environment(venv: Path, variables: Sequence[str]) -> dict[str, str]:
    venv = venv.absolute()
    if not (venv / "bin" / "python").exists():
        raise BadInput(f"{venv} is not a venv, since it has no bin/python.", "Give --venv a venv's folder.")
    path = os.pathsep.join([str(venv / "bin"), *os.get_exec_path()])
    return {**os.environ, "PATH": path, "VIRTUAL_ENV": str(venv), **user_container.parse_variables(variables)}


@contextlib.contextmanager
def prepared(daemon: Daemon, place: Place) -> Iterator[tuple[Image, ContainerSettings]]:
    variables = user_container.parse_variables(place.variables)
    volumes = [user_container.parse_volume(each) for each in place.volumes]
    image = pull.find_or_pull(daemon, history.image_or_last_built(place.image, place.folder), note)
    tree = _with_working_tree(daemon, image, place)
    venvs = [venv for volume in volumes for venv in working_tree.protected_venvs(volume, _VOLUME_DEPTH)]
    settings = replace(tree, mounts=[*venvs, *tree.mounts, *volumes], env={**tree.env, **variables})
    with user_container.mountable(image, settings) as settings:
        yield image, settings


def _with_working_tree(daemon: Daemon, image: Image, place: Place) -> ContainerSettings:
    settings = ContainerSettings(user_container.callers_user(daemon), {}, [], place.network)
    inputs = image_inputs.of_image(place.folder, image.id)
    if inputs is None:
        note(f"{image.title} was not built from {place.folder.resolve()} on this machine, so that is not mounted.")
        return settings
    if changed := inputs.changed_files():
        note(f"{' and '.join(changed)} changed after this image was built. `imgtool build` brings it up to date.")
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    if not inputs.folders:
        tree = Mount(place.folder.resolve(), _WORKSPACE)
        return replace(settings, mounts=[tree, *working_tree.protected_venvs(tree)], env=env, workdir=_WORKSPACE)
    mounts, variables = working_tree.mounted(daemon, image, inputs, place.folder)
    return replace(settings, mounts=mounts, env={**env, **variables})
