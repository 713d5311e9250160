"""Reads what the user has given Docker for a registry: a login, and certificate authorities."""

import base64
import contextlib
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import docker.auth
import docker.errors

from imgprobe.errors import MachineLacks
from imgtool.config import references


@dataclass(frozen=True)
class RegistryLogin:
    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)


class HelperFailed(MachineLacks):
    def __init__(self, host: str, said: str) -> None:
        super().__init__(
            f"Docker's credential helper for {host} failed: {said}",
            "Install that helper, or remove it from `credHelpers` and `credsStore` in Docker's config.json.",
        )


def find(reference: str) -> list[RegistryLogin]:
    """Return the logins to try. Docker's client takes DOCKER_AUTH_CONFIG's from 28.3, and config.json's before that."""
    host = references.registry(reference)
    given = _listed(_parsed(os.environ.get("DOCKER_AUTH_CONFIG", "")), host)
    stored: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        stored = _parsed((_config_folder() / "config.json").read_bytes())
    try:
        return [*given, *(_from_helper(stored, host) or _listed(stored, host))]
    except HelperFailed:
        if not given:
            raise
        return given


def _parsed(text: str | bytes) -> dict[str, Any]:
    """Docker warns of settings that it cannot read, and goes on without them."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(text))
    return {}


def _listed(config: Mapping[str, Any], host: str) -> list[RegistryLogin]:
    """The SDK's own reader drops an entry that has `username` and `password` in place of `auth`."""
    logins = []
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        for address, entry in config.get("auths", {}).items():
            if docker.auth.resolve_index_name(address) == docker.auth.resolve_index_name(host):
                user, _, password = base64.b64decode(entry.get("auth") or "").decode().partition(":")
                logins += _login({**entry, "username": user, "password": password} if user else entry)
    return logins


def _from_helper(config: Mapping[str, Any], host: str) -> list[RegistryLogin]:
    helpers = docker.auth.AuthConfig({key: config[key] for key in ("credsStore", "credHelpers") if config.get(key)})
    try:
        # The SDK warns of a missing helper, and then raises for it.
        with warnings.catch_warnings(action="ignore"):
            return _login(helpers.resolve_authconfig(host) or {})
    except docker.errors.DockerException as error:
        raise HelperFailed(host, str(error)) from None


def _login(entry: Mapping[str, str]) -> list[RegistryLogin]:
    values = {key.lower(): value or "" for key, value in entry.items()}
    login = RegistryLogin(values.get("username", ""), values.get("password", ""), values.get("identitytoken", ""))
    return [login] if login.password or login.identity_token else []


def authorities(reference: str) -> list[Path]:
    """Return the certificates that `docker push` also trusts for this registry, as root, rootless or on a desktop."""
    user_config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "docker")
    folders = (Path("/etc/docker"), user_config, _config_folder())
    return [
        path for each in folders for path in sorted((each / "certs.d" / references.registry(reference)).glob("*.crt"))
    ]


def _config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
