"""Talks to registries through the `docker` command, so that its logins and credential helpers serve."""

import functools
import hashlib
import json
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import docker.auth
import docker.errors

from imgprobe.errors import MachineLacks
from imgtool.config.platforms import Platform
from imgtool.engine import command
from imgtool.image import references

# Seconds before each further try.
PAUSES = (1, 3, 9)
_PASSING = re.compile(
    r"\b(429|500|502|503|504)\b[ :]|toomanyrequests|timeout"
    r"|connection re(set|fused)|broken pipe|\bEOF\b|closed network",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"\b40[13]\b[ :]|unauthorized|denied|no basic auth|authorization failed", re.IGNORECASE)
_ABSENT = re.compile(r"not found|manifest unknown|name unknown", re.IGNORECASE)


class RegistryFailed(MachineLacks):
    pass


class Refused(RegistryFailed):
    pass


class Absent(RegistryFailed):
    pass


def is_passing(said: str) -> bool:
    return bool(_PASSING.search(said)) and not _REFUSED.search(said)


def has_login(reference: str) -> bool:
    try:
        return bool(docker.auth.load_config().resolve_authconfig(references.registry(reference)))
    except docker.errors.DockerException:
        return True  # a credential helper that only the `docker` command can find


class Registry:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def push(self, tag: str, context: str | None) -> str:
        """Returns the digest that the registry was given. The tag is written last, once every layer is there."""
        said = self._ask(tag, "push", tag, context=context)
        return str(re.findall(r"digest: (sha256:[0-9a-f]{64})", said)[-1])

    def pull(self, reference: str, platform: Platform | None = None) -> None:
        chosen = [f"--platform={platform.docker}"] if platform else []
        self._ask(reference, "pull", "--quiet", *chosen, "--", reference)

    def manifest(self, reference: str) -> tuple[str, dict[str, Any]]:
        """With its digest."""
        raw = self._ask(reference, "buildx", "imagetools", "inspect", "--raw", reference)
        return "sha256:" + hashlib.sha256(raw.encode()).hexdigest(), json.loads(raw)

    def images(self, reference: str) -> dict[str, str | None]:
        """The digest of each image that it names, with its platform where an index says."""
        digest, found = self.manifest(reference)
        if "manifests" not in found:
            return {digest: None}
        listed = {each["digest"]: each.get("platform", {}) for each in found["manifests"]}
        # An attestation has the platform unknown/unknown.
        return {key: f"{x.get('os')}/{x.get('architecture')}" for key, x in listed.items() if x.get("os") != "unknown"}

    def layer_sizes(self, reference: str) -> list[int]:
        manifests = (self.manifest(f"{references.repository(reference)}@{each}")[1] for each in self.images(reference))
        return [layer["size"] for each in manifests for layer in each["layers"]]

    def labels(self, reference: str) -> list[dict[str, str]]:
        """Of each platform's image."""
        found = json.loads(
            self._ask(reference, "buildx", "imagetools", "inspect", "--format={{json .Image}}", reference)
        )
        return [each["config"].get("Labels") or {} for each in ([found] if "config" in found else found.values())]

    def name(self, tag: str, sources: Sequence[str]) -> str:
        """Points a tag at one digest, or at an index of several. Returns the digest that it then has."""
        wanted = {digest for source in sources for digest in self.images(source)}
        self._ask(tag, "buildx", "imagetools", "create", *_as_it_is(), f"--tag={tag}", *sources)
        digest, _ = self.manifest(tag)
        if self.images(f"{references.repository(tag)}@{digest}").keys() != wanted:
            raise RegistryFailed(f"{tag} was moved, but now names other images.", "Something else is pushing to it.")
        return digest

    def _ask(self, reference: str, *arguments: str, context: str | None = None) -> str:
        host = references.registry(reference)
        for pause in (*PAUSES, None):
            done = command.docker(*arguments, context=context)
            if not done.returncode:
                return done.stdout
            # A signed address, to which a registry sends uploads, is as good as a password.
            said = re.sub(r"\?[^\s\"]+", "", command.complaint(done))
            if pause is None or not is_passing(said):
                break
            self._note(f"{host} failed, so trying again in {pause} s: {said}")
            time.sleep(pause)
        if _REFUSED.search(said):
            step = f"Run `docker login {host}` as a user who may write to {references.repository(reference)}."
            raise Refused(f"{host} refused the login: {said}", step)
        if _ABSENT.search(said):
            raise Absent(f"{host} has no {reference}.", "Check the repository and the digest.")
        raise RegistryFailed(f"{host} failed: {said}", "Check the registry, and run the command again.")


@functools.cache
def _as_it_is() -> list[str]:
    """Later releases of buildx would wrap a single image in an index, which has another digest."""
    flag = "--prefer-index"
    return [f"{flag}=false"] * (flag in command.docker("buildx", "imagetools", "create", "--help").stdout)
