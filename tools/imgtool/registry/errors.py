"""Decides what to do about a registry's error: try again, or give its cause and a next step."""

import re
import time
from collections.abc import Callable

from imgprobe.errors import MachineLacks
from imgtool.config import references
from imgtool.registry import api

PAUSES_IN_SECONDS = (1, 3, 9)
_TEMPORARY = re.compile(
    r"\b(429|500|502|503|504)\b[ :]|toomanyrequests|timeout"
    r"|connection re(set|fused)|broken pipe|\bEOF\b|closed network",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"\b40[13]\b[ :]|unauthorized|denied|no basic auth|authorization failed", re.IGNORECASE)


class RegistryFailed(MachineLacks):
    pass


class Refused(RegistryFailed):
    pass


class Absent(RegistryFailed):
    pass


def explained(reference: str, said: str, writing: bool) -> RegistryFailed:
    host, repository = references.registry(reference), references.repository(reference)

    def has(pattern: str) -> bool:
        return bool(re.search(pattern, said, re.IGNORECASE))

    if has(r"error getting credentials|docker-credential-"):
        failure = api.HelperFailed(host, said)
        return RegistryFailed(failure.cause, failure.next_step)
    if has(r"x509|certificate"):
        step = f"Put its authority's certificate in /etc/docker/certs.d/{host}/ca.crt, or ~/.docker/certs.d on macOS."
        return RegistryFailed(f"{host} has a certificate that is not trusted: {said}", step)
    if has(r"WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|HTTP response to HTTPS"):
        step = f"Give it TLS, or add {host} to `insecure-registries` in the Docker daemon's daemon.json."
        return RegistryFailed(f"{host} speaks only plain HTTP: {said}", step)
    if has(r"immutab|tag.invalid|tag.*already exists|cannot be overwritten|cannot update tag"):
        step = "Use a tag that is new, or let the registry's administrator allow this one to move."
        return Refused(f"{host} does not let {reference} be moved: {said}", step)
    # With the containerd image store, Docker shows the status of a refusal and drops its explanation.
    if has(r"PUT request to \S+/manifests/(?!sha256:)\S+ (400|409|412) "):
        step = "Registries answer so for an immutable tag. Use a tag that is new, or see the registry's log."
        return Refused(f"{host} took the layers, and refused to move {reference}: {said}", step)
    if is_expiry(said):
        step = f"Run `docker login {host}` again, and repeat the command. The layers that arrived are kept."
        return Refused(f"The login for {host} expired: {said}", step)
    if writing and has(r"name.unknown|repository.*(does not exist|not found)"):
        step = "Create it first. Some registries, such as Amazon's ECR, do not make one on a push."
        return RegistryFailed(f"{host} has no repository {repository}: {said}", step)
    if writing and has(r"\b405\b|method not allowed|read.only"):
        return Refused(f"{host} takes no uploads: {said}", "Push to a registry that is not a mirror or read-only.")
    if is_refusal(said):
        step = f"Run `docker login {host}` as a user who may {'write to' if writing else 'read'} {repository}."
        return Refused(f"{host} refused the login: {said}", step)
    if not writing and has(r"not found|manifest unknown|name unknown"):
        return Absent(f"{host} has no {reference}.", "Check the repository and the digest.")
    return RegistryFailed(f"{host} failed: {said}", "Check the registry, and run the command again.")


def is_refusal(error: str) -> bool:
    return bool(_REFUSED.search(error))


def is_expiry(error: str) -> bool:
    return bool(re.search(r"token.{0,40}expired|expired.{0,20}token|invalid_token", error, re.IGNORECASE))


def is_temporary(error: str) -> bool:
    """Each new try asks for a new token."""
    return is_expiry(error) or (bool(_TEMPORARY.search(error)) and not is_refusal(error))


class Retries:
    """The tries that are left for one operation."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._pauses = list(PAUSES_IN_SECONDS)

    def wait_for_another(self, error: str, announcement: str) -> bool:
        """Wait and return True if the error is temporary and a try is left."""
        return is_temporary(error) and self.wait(announcement)

    def wait(self, announcement: str) -> bool:
        """Wait and return True if a try is left."""
        if not self._pauses:
            return False
        pause = self._pauses.pop(0)
        self._note(f"{announcement} (a temporary error; trying again in {pause} s)")
        time.sleep(pause)
        return True
