"""An image's name, as Docker writes it and as each launcher wants it."""

import os

from pydantic import TypeAdapter, ValidationError

from imgprobe.errors import BadInput
from imgprobe.report import identity
from imgtool.config import references
from imgtool.config.schema import Base


def is_file(name: str) -> bool:
    """Returns whether the name is that of an image file, which need only exist on the node."""
    return name.startswith(("/", "./", "../")) or name.endswith((".sqsh", ".squashfs", ".sif"))


def checked(name: str) -> str:
    """Returns the name without a scheme. The error does not repeat the name, since it may contain a login."""
    try:
        return str(TypeAdapter(Base).validate_python(name.removeprefix("docker://").replace("#", "/", 1)))
    except ValidationError:
        raise BadInput(
            "That is not an image's name.",
            "Give one such as registry.example.com/team/train@sha256:DIGEST. Logins go in the launcher's settings.",
        ) from None


def _parts(name: str) -> tuple[str, str]:
    """Returns the repository, and the digest or else the tag. Older launchers refuse a name that has both."""
    repository, tag = references.split(name)
    return repository, identity.digest_in(name) or tag or "latest"


def for_pyxis(name: str) -> str:
    """Returns enroot's form, REGISTRY#IMAGE:TAG, with a digest as the tag. Older releases refuse Docker's form."""
    if is_file(name):
        return os.path.abspath(name)
    repository, version = _parts(name)
    registry = references.named_registry(repository)
    path = repository.partition("/")[2] if registry else repository
    return f"{path}:{version}" if registry in (None, "docker.io") else f"{registry}#{path}:{version}"


def for_apptainer(name: str) -> str:
    if is_file(name):
        return os.path.abspath(name)
    repository, version = _parts(name)
    return f"docker://{repository}{'@' if identity.digest_in(name) else ':'}{version}"
