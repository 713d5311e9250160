"""Reads what the user has given Docker for a registry: a login, and certificate authorities."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import docker.auth
import docker.errors

from imgprobe.errors import MachineLacks
from imgtool.image import references


@dataclass(frozen=True)
class RegistryLogin:
    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)


def find(reference: str) -> RegistryLogin | None:
    host = references.registry(reference)
    try:
        # The SDK warns of a missing helper, and then raises for it.
        with warnings.catch_warnings(action="ignore"):
            found = docker.auth.load_config().resolve_authconfig(host)
    except docker.errors.DockerException as error:
        raise helper_failure(host, str(error)) from None
    if not found:
        return None
    values = {key.lower(): value or "" for key, value in found.items()}
    return RegistryLogin(values.get("username", ""), values.get("password", ""), values.get("identitytoken", ""))


def helper_failure(host: str, said: str) -> MachineLacks:
    return MachineLacks(
        f"Docker's credential helper for {host} failed: {said}",
        "Install that helper, or remove it from `credHelpers` and `credsStore` in Docker's config.json.",
    )


def authorities(reference: str) -> list[Path]:
    """Return the certificates that `docker push` also trusts for this registry, as root, rootless or on a desktop."""
    home = Path.home()
    user_config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "docker")
    folders = (Path("/etc/docker"), user_config, Path(os.environ.get("DOCKER_CONFIG") or home / ".docker"))
    return [
        path for each in folders for path in sorted((each / "certs.d" / references.registry(reference)).glob("*.crt"))
    ]
