"""Chooses between Docker and Podman, and runs that engine's command, which knows the user's settings and logins."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Protocol

from imgprobe.errors import BadInput, MachineLacks
from imgtool import process
from imgtool.config import references

VARIABLE = "IMGTOOL_ENGINE"
_DOCKER_SOCKET = "/var/run/docker.sock"
# The service ends when its input closes, which it also does if imgtool is killed.
_PODMAN_SERVICE = """
podman system service --time=0 "unix://$1/api.sock" 2>"$1/log" || : >"$1/failed" &
read -r _; trap '' TERM; kill 0; rm -rf "$1"
"""
_SECONDS_TO_START = 60
_PODMAN_HELPERS = "/usr/local/libexec/podman:/usr/local/lib/podman:/usr/libexec/podman:/usr/lib/podman"


class Client(Protocol):
    """All that differs between the engines, apart from building. Both serve Docker's API."""

    program: str
    title: str
    remedy: str
    security_options: tuple[str, ...]
    """A container that has the user's folders mounted needs these."""

    def api(self, context: str | None) -> AbstractContextManager[dict[str, str]]:
        """Yield the environment variables with which Docker's SDK reaches the engine."""

    def has_init(self) -> bool:
        """Return whether a container can be given a first process that passes signals on."""

    def transfer(self, verb: str, reference: str) -> list[str]:
        """Return the start of a `push` or a `pull`. A push prints its digest last."""


class Docker:
    program, title = "docker", "Docker"
    remedy = "Install Docker's client and buildx, or Podman."
    security_options: tuple[str, ...] = ()

    @contextlib.contextmanager
    def api(self, context: str | None) -> Iterator[dict[str, str]]:
        """The SDK finds contexts only where there is a config.json, and otherwise takes the default daemon."""
        if not context and not os.environ.get("DOCKER_HOST"):
            context = os.environ.get("DOCKER_CONTEXT")
        if not context:
            yield dict(os.environ)
            return
        done = run("context", "inspect", context)
        if done.returncode:
            raise BadInput(f"There is no Docker context {context!r}.", "See `docker context ls`.")
        found = json.loads(done.stdout)[0]
        address = {"DOCKER_HOST": found["Endpoints"]["docker"]["Host"]}
        if (found.get("TLSMaterial") or {}).get("docker"):
            address["DOCKER_CERT_PATH"] = os.path.join(found["Storage"]["TLSPath"], "docker")
            address["DOCKER_TLS_VERIFY"] = "" if found["Endpoints"]["docker"]["SkipTLSVerify"] else "1"
        yield address

    def has_init(self) -> bool:
        return True

    def transfer(self, verb: str, reference: str) -> list[str]:
        return [verb]


class Podman:
    program, title = "podman", "Podman"
    remedy = "Install Podman, from your distribution or from conda-forge."
    # SELinux would otherwise refuse every mounted folder.
    security_options: tuple[str, ...] = ("label=disable",)

    @contextlib.contextmanager
    def api(self, context: str | None) -> Iterator[dict[str, str]]:
        """Podman has no daemon, so its API is served for as long as imgtool needs it."""
        if not shutil.which(self.program):
            raise MachineLacks("The `podman` command is not on PATH.", self.remedy)
        # A socket's path is limited to about 100 bytes, which a scheduler's TMPDIR can exceed.
        folder = Path(tempfile.mkdtemp(prefix="imgtool-", dir="/tmp"))
        command = ("/bin/sh", "-c", _PODMAN_SERVICE, "sh", folder)
        with process.start(*command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True):
            deadline = time.monotonic() + _SECONDS_TO_START
            while not (folder / "api.sock").exists():
                if (folder / "failed").exists() or time.monotonic() > deadline:
                    said = "".join((folder / "log").read_text("utf-8", "replace").splitlines()[-1:])
                    raise MachineLacks(f"Podman does not start. {said}".strip(), "See what `podman info` says.")
                time.sleep(0.01)
            yield {"DOCKER_HOST": f"unix://{folder}/api.sock"}

    def has_init(self) -> bool:
        return bool(shutil.which("catatonit") or shutil.which("catatonit", path=_PODMAN_HELPERS))

    def transfer(self, verb: str, reference: str) -> list[str]:
        # Docker needs no TLS for a registry on this machine.
        is_local = references.is_loopback(references.registry(reference))
        return [verb, *["--tls-verify=false"] * is_local, *["--digestfile=/dev/stdout"] * (verb == "push")]


def current() -> Client:
    name = os.environ.get(VARIABLE) or ("podman" if not _has_docker() and shutil.which("podman") else "docker")
    if name not in ("docker", "podman"):
        raise BadInput(f"{name!r} is not an engine.", f"Give --engine or {VARIABLE} either docker or podman.")
    return Podman() if name == "podman" else Docker()


def _has_docker() -> bool:
    """A login node may have the command and no daemon for this user, or a `docker` that only runs Podman."""
    if not (program := shutil.which("docker")) or os.path.realpath(program).endswith("/podman"):
        return False
    if os.path.getsize(program) < 2**12 and b"podman" in Path(program).read_bytes():
        return False
    contexts = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "contexts")
    return bool(os.environ.get("DOCKER_HOST")) or os.path.isdir(contexts) or os.access(_DOCKER_SOCKET, os.W_OK)


def environment(context: str | None) -> dict[str, str | None]:
    """Return the variables that select a Docker context. DOCKER_HOST would override it."""
    return {"DOCKER_HOST": None, "DOCKER_CONTEXT": context} if context else {}


def run(*arguments: str, context: str | None = None, trusted: Path | None = None) -> subprocess.CompletedProcess[str]:
    """`trusted` is a file of all the certificate authorities that the command is to trust."""
    env = environment(context) | ({"SSL_CERT_FILE": str(trusted)} if trusted else {})
    engine = current()
    return process.run(engine.program, *arguments, env=env, remedy=engine.remedy)


def error_line(done: subprocess.CompletedProcess[str]) -> str:
    lines = (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()
    return lines[-1].removeprefix("ERROR: ").removeprefix("Error: ")


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\n]', text) else text
