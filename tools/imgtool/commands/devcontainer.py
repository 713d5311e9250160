"""`imgtool devcontainer`: writes the container of `imgtool run` as a devcontainer.json, for an editor to start."""

import hashlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from imgprobe import files, masking
from imgprobe.errors import BadInput
from imgtool.commands import flags, run
from imgtool.config import config_file
from imgtool.console import note
from imgtool.engine.daemon import Image, connect
from imgtool.launchers import user_container
from imgtool.launchers.user_container import ContainerSettings


def devcontainer(
    image: flags.ImageOrLast = None,
    folder: flags.Folder = Path(),
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: .devcontainer/devcontainer.json in the project."),
    ] = None,
    volume: flags.Volumes = None,
    publish: flags.Ports = None,
    network: flags.ContainerNetwork = None,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    path = output or folder / ".devcontainer/devcontainer.json"
    if os.path.lexists(path) and not _is_unedited(config_file.read_text(path)):
        raise BadInput(f"{path} exists, and is not as imgtool wrote it.", "Move it away, or name another with -o.")
    place = run.Place(image, None, folder, {}, volume or (), network, publish or ())
    with connect() as daemon:
        gpus = user_container.gpu_flags(daemon, None, note)
        found, settings = run.container_for(daemon, place)
    description = _description(found, user_container.lasting(found, settings), gpus, folder.resolve())
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, _text(description))
    note(f'Wrote {path}. In VS Code, choose "Dev Containers: Reopen in Container".')
    return 0


def _text(description: dict[str, Any]) -> str:
    checksum = hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]
    return json.dumps({**description, "customizations": {"imgtool": {"checksum": checksum}}}, indent=2) + "\n"


def _is_unedited(text: str) -> bool:
    try:
        return text == _text({key: value for key, value in json.loads(text).items() if key != "customizations"})
    except (ValueError, AttributeError):
        return False


def _description(image: Image, settings: ContainerSettings, gpus: list[str], project: Path) -> dict[str, Any]:
    def portable(flag: str) -> str:
        start = rf'(?<=source=){re.escape(str(project))}(?=[/,"])'
        return re.sub(start, "${localWorkspaceFolder}", flag.removeprefix("--mount="))

    tree = next((mount for mount in settings.mounts if project.is_relative_to(mount.source)), None)
    if tree is None:
        raise BadInput(f"{image.title} is not an image of the project in {project}.", "Run `imgtool build` there.")
    # The editor installs its server in the home folder, which a user whom the image does not know lacks.
    home = {} if settings.user.startswith("0:") else {"HOME": "/tmp"}
    secret = [name for name, value in settings.env.items() if masking.is_secret(name, value)]
    return {
        "name": project.name,
        "image": image.title,
        "workspaceMount": portable(tree.flag()),
        "workspaceFolder": settings.workdir or image.workdir,
        "mounts": [portable(mount.flag()) for mount in settings.mounts if mount is not tree],
        "containerEnv": {**home, **settings.env, **{name: f"${{localEnv:{name}}}" for name in secret}},
        "updateRemoteUserUID": False,
        "runArgs": [*gpus, *user_container.machine_flags(replace(settings, workdir=None))],
    }
