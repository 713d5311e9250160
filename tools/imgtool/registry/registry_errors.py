"""Turns what a registry said into its cause and a next step."""

import re

from imgprobe.errors import MachineLacks
from imgtool.config import references
from imgtool.registry import registry_credentials, retries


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
        failure = registry_credentials.HelperFailed(host, said)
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
    if retries.is_expiry(said):
        step = f"Run `docker login {host}` again, and repeat the command. The layers that arrived are kept."
        return Refused(f"The login for {host} expired: {said}", step)
    if writing and has(r"name.unknown|repository.*(does not exist|not found)"):
        step = "Create it first. Some registries, such as Amazon's ECR, do not make one on a push."
        return RegistryFailed(f"{host} has no repository {repository}: {said}", step)
    if writing and has(r"\b405\b|method not allowed|read.only"):
        return Refused(f"{host} takes no uploads: {said}", "Push to a registry that is not a mirror or read-only.")
    if retries.is_refusal(said):
        step = f"Run `docker login {host}` as a user who may {'write to' if writing else 'read'} {repository}."
        return Refused(f"{host} refused the login: {said}", step)
    if not writing and has(r"not found|manifest unknown|name unknown"):
        return Absent(f"{host} has no {reference}.", "Check the repository and the digest.")
    return RegistryFailed(f"{host} failed: {said}", "Check the registry, and run the command again.")
