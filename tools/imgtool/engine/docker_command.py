"""Runs the `docker` command, which knows the user's contexts, builders and logins."""

import logging
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from imgprobe.errors import MachineLacks
from imgprobe.masking import mask

COMMAND_LOG = logging.getLogger("imgtool.commands")


def environment(context: str | None) -> dict[str, str]:
    """Return the environment that selects a Docker context. DOCKER_HOST is left out, since it would override it."""
    if context is None:
        return dict(os.environ)
    return {**{name: x for name, x in os.environ.items() if name != "DOCKER_HOST"}, "DOCKER_CONTEXT": context}


def run(*arguments: str, context: str | None = None, trusted: Path | None = None) -> subprocess.CompletedProcess[str]:
    """`trusted` is a file of all the certificate authorities that the command is to trust."""
    COMMAND_LOG.info("%s", shlex.join(["docker", *arguments]))
    try:
        return subprocess.run(
            ["docker", *arguments],
            env={**environment(context), **({"SSL_CERT_FILE": str(trusted)} if trusted else {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError:
        raise _absent() from None


def start(*arguments: str, variables: Mapping[str, str], own_session: bool) -> subprocess.Popen[bytes]:
    """Start the command with this process's input and output. The secrets among `variables` stay out of the log."""
    COMMAND_LOG.info("%s", shlex.join(mask(word, variables) for word in ["docker", *arguments]))
    try:
        return subprocess.Popen(["docker", *arguments], start_new_session=own_session)
    except FileNotFoundError:
        raise _absent() from None


def _absent() -> MachineLacks:
    return MachineLacks("The `docker` command is not on PATH.", "Install Docker's client and buildx.")


def error_line(done: subprocess.CompletedProcess[str]) -> str:
    lines = (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()
    return lines[-1].removeprefix("ERROR: ")


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\n]', text) else text
