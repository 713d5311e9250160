"""Runs the `docker` command, which holds the user's contexts, builders and logins."""

import os
import subprocess

from imgprobe.errors import MachineLacks


def environment(context: str | None) -> dict[str, str]:
    """For another context than the current one. DOCKER_HOST would beat it."""
    if context is None:
        return dict(os.environ)
    return {**{name: x for name, x in os.environ.items() if name != "DOCKER_HOST"}, "DOCKER_CONTEXT": context}


def docker(*arguments: str, context: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["docker", *arguments],
            env=environment(context),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError:
        raise MachineLacks("The `docker` command is not on PATH.", "Install Docker's client and buildx.") from None


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    lines = (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()
    return lines[-1].removeprefix("ERROR: ")
