"""The connection to the engine, and its images."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

import docker
import docker.errors
import requests

from imgprobe.errors import BadInput, MachineLacks
from imgtool.engine import command
from imgtool.engine.streams import read_tar
from imgtool.image import references

# Creating the first container of a large image can mean unpacking it.
_TIMEOUT = 1800


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    labels: dict[str, str]
    tags: list[str]
    user: str
    env: dict[str, str]
    machine: str
    entrypoint: list[str]
    digests: list[str]
    """Its id, and each digest by which a registry knows it."""


@contextlib.contextmanager
def connect(context: str | None = None) -> Iterator[docker.APIClient]:
    """A context's engine, or the one that the `docker` command uses. Its failures inside the block become messages."""
    try:
        api = docker.from_env(timeout=20, use_ssh_client=True, environment=_address(context)).api
        api.ping()
    except (docker.errors.DockerException, OSError) as error:
        denied = "PermissionError" in repr(error) or "Permission denied" in str(error)
        raise MachineLacks(
            "This user may not use the Docker engine." if denied else "No Docker engine answers.",
            "Add the user to the `docker` group, or use rootless Docker."
            if denied
            else "Start Docker, or set DOCKER_HOST. In a checkout of imgtool, `tools/dev` provides an engine.",
        ) from error
    api.timeout = _TIMEOUT
    try:
        yield api
    except docker.errors.APIError as error:
        raise MachineLacks(
            f"The engine refused: {error.explanation}", "Check the engine's log and its disk."
        ) from error
    except requests.RequestException as error:
        raise MachineLacks("The engine stopped answering.", "Restart it, and run the command again.") from error
    finally:
        api.close()


def _address(context: str | None) -> dict[str, str]:
    """The SDK finds contexts only where there is a config.json, and otherwise takes the default engine in silence."""
    context = context or (None if os.environ.get("DOCKER_HOST") else os.environ.get("DOCKER_CONTEXT"))
    if not context:
        return dict(os.environ)
    done = command.docker("context", "inspect", context)
    if done.returncode:
        raise BadInput(f"There is no Docker context {context!r}.", "See `docker context ls`.")
    found = json.loads(done.stdout)[0]
    address = {"DOCKER_HOST": found["Endpoints"]["docker"]["Host"]}
    if (found.get("TLSMaterial") or {}).get("docker"):
        address["DOCKER_CERT_PATH"] = os.path.join(found["Storage"]["TLSPath"], "docker")
        address["DOCKER_TLS_VERIFY"] = "" if found["Endpoints"]["docker"]["SkipTLSVerify"] else "1"
    return address


def find_image(api: docker.APIClient, name: str) -> Image:
    """Never pulls: an image of many gigabytes should not arrive because of a typing mistake."""
    try:
        found = api.inspect_image(name)
    except (docker.errors.APIError, docker.errors.NullResource) as error:
        if isinstance(error, docker.errors.APIError) and error.is_server_error():
            raise
        raise BadInput(
            f"The engine has no image {name!r}.", "Build it, fetch it with `docker pull`, or see `docker images`."
        ) from error
    config = found["Config"]
    env = {name: value for name, _, value in (each.partition("=") for each in config.get("Env") or ())}
    tags = found.get("RepoTags") or []
    return Image(
        found["Id"],
        name,
        config.get("Labels") or {},
        tags,
        config.get("User") or "",
        env,
        found["Architecture"],
        config.get("Entrypoint") or [],
        list(dict.fromkeys([found["Id"], *(each.rpartition("@")[2] for each in found.get("RepoDigests") or ())])),
    )


def tag(api: docker.APIClient, image: Image, name: str) -> None:
    repository, version = references.split(name)
    api.tag(image.id, repository, version or "latest", force=True)


def untag(api: docker.APIClient, name: str) -> None:
    with contextlib.suppress(docker.errors.APIError):
        api.remove_image(name, noprune=True)


def largest_layer(api: docker.APIClient, image: Image, limit: int) -> int:
    """As it would be pushed, if that may be over the limit. The engine tells only what layers take unpacked."""
    unpacked = max((int(step["Size"]) for step in api.history(image.id)), default=0)
    if 0 < unpacked <= limit:
        return unpacked
    with read_tar(api.get_image(image.id)) as archive:
        return max(member.size for member in archive)


def keeps_compressed_layers(api: docker.APIClient) -> bool:
    """Only the containerd image store does. The classic one compresses with gzip as it pushes."""
    return ["driver-type", "io.containerd.snapshotter.v1"] in (api.info().get("DriverStatus") or [])
