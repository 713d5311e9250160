"""Runs the `docker` command, which knows the user's contexts, builders and logins."""

import re
import subprocess
from pathlib import Path

from imgtool import process

REMEDY = "Install Docker's client and buildx."


def environment(context: str | None) -> dict[str, str | None]:
    """Return the variables that select a Docker context. DOCKER_HOST would override it."""
    return {"DOCKER_HOST": None, "DOCKER_CONTEXT": context} if context else {}


def run(*arguments: str, context: str | None = None, trusted: Path | None = None) -> subprocess.CompletedProcess[str]:
    """`trusted` is a file of all the certificate authorities that the command is to trust."""
    env = environment(context) | ({"SSL_CERT_FILE": str(trusted)} if trusted else {})
    return process.run("docker", *arguments, env=env, remedy=REMEDY)


def error_line(done: subprocess.CompletedProcess[str]) -> str:
    lines = (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()
    return lines[-1].removeprefix("ERROR: ")


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\n]', text) else text
