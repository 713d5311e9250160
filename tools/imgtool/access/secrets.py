"""The config's own secrets."""

import os
from pathlib import Path

from imgprobe.errors import BadInput
from imgtool.config.schema import Config, Secret


def file_of(folder: Path, secret: Secret) -> Path | None:
    return (folder / os.path.expanduser(secret.file)).absolute() if secret.file else None


def sources(folder: Path, config: Config) -> dict[str, str | Path]:
    """Return where each secret is read from: the name of an environment variable, or a file."""
    return {name: file_of(folder, secret) or secret.env or "" for name, secret in config.secrets.items()}


def values(folder: Path, config: Config) -> list[str]:
    """Return the secrets' values, so that logs can be masked. A missing one is an error before the build starts."""
    found = []
    for name, source in sources(folder, config).items():
        if isinstance(source, Path):
            if not source.is_file():
                cause = f"The secret {name} comes from {source}, which does not exist."
                raise BadInput(cause, f"Create that file, or change `secrets.{name}.file` in the config.")
            found.append(source.read_text(errors="replace"))
        else:
            if source not in os.environ:
                cause = f"The secret {name} comes from {source}, an environment variable that is not set."
                raise BadInput(cause, f"Export {source}, and build again.")
            found.append(os.environ[source])
    if config.ssh and not os.environ.get("SSH_AUTH_SOCK"):
        raise BadInput(
            "`ssh` is set, but there is no ssh agent.", "Run `eval $(ssh-agent) && ssh-add`, and build again."
        )
    return found
