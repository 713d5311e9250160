"""The config's own secrets."""

import os
from pathlib import Path

from imgprobe.errors import BadInput
from imgtool.config.schema import Config, Secret


def file_of(folder: Path, secret: Secret) -> Path | None:
    return (folder / os.path.expanduser(secret.file)).absolute() if secret.file else None


def sources(folder: Path, config: Config) -> dict[str, str | Path]:
    """Where each is read from: a variable's name, or a file."""
    return {name: file_of(folder, secret) or secret.env or "" for name, secret in config.secrets.items()}


def values(folder: Path, config: Config) -> list[str]:
    """For keeping them out of logs. Raises if one cannot be had, which is better learnt now than in mid-build."""
    found = []
    for name, source in sources(folder, config).items():
        value = source.read_text(errors="replace") if isinstance(source, Path) and source.is_file() else None
        if isinstance(source, str):
            value = os.environ.get(source)
        if value is None:
            raise BadInput(
                f"The secret {name} comes from {source}, which does not exist.", "Provide it, and build again."
            )
        found.append(value)
    if config.ssh and not os.environ.get("SSH_AUTH_SOCK"):
        raise BadInput(
            "`ssh` is set, but there is no ssh agent.", "Run `eval $(ssh-agent) && ssh-add`, and build again."
        )
    return found
