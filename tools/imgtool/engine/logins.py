"""Reads which registries the user has logged in to."""

import docker.auth
import docker.errors

from imgtool.image import references


def has_login(reference: str) -> bool:
    try:
        return bool(docker.auth.load_config().resolve_authconfig(references.registry(reference)))
    except docker.errors.DockerException:
        return True  # a credential helper that only the `docker` command can find
