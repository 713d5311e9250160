"""Talks to registries through the `docker` command, so that its logins and credential helpers serve."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from imgprobe.errors import MachineLacks
from imgtool.config.platforms import Platform
from imgtool.engine import compatibility, docker_command, retries
from imgtool.image import references

_ABSENT = re.compile(r"not found|manifest unknown|name unknown", re.IGNORECASE)


class RegistryFailed(MachineLacks):
    pass


class Refused(RegistryFailed):
    pass


class Absent(RegistryFailed):
    pass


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
        """Return the manifest's digest and its content."""
        raw = self._ask(reference, "buildx", "imagetools", "inspect", "--raw", reference)
        return "sha256:" + hashlib.sha256(raw.encode()).hexdigest(), json.loads(raw)

    def images(self, reference: str) -> dict[str, str | None]:
        """Map the digest of each image that the reference names to its platform, if an index gives one."""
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
        """Return the labels of each platform's image."""
        found = json.loads(
            self._ask(reference, "buildx", "imagetools", "inspect", "--format={{json .Image}}", reference)
        )
        return [each["config"].get("Labels") or {} for each in ([found] if "config" in found else found.values())]

    def name(self, tag: str, sources: Sequence[str]) -> str:
        """Points a tag at one digest, or at an index of several. Returns the digest that it then has."""
        wanted = {digest for source in sources for digest in self.images(source)}
        self._ask(
            tag, "buildx", "imagetools", "create", *compatibility.digest_preserving_flags(), f"--tag={tag}", *sources
        )
        digest, _ = self.manifest(tag)
        if self.images(f"{references.repository(tag)}@{digest}").keys() != wanted:
            raise RegistryFailed(
                f"{tag} was moved, but now names other images.",
                "Stop whatever else is pushing to that tag, and try again.",
            )
        return digest

    def _ask(self, reference: str, *arguments: str, context: str | None = None) -> str:
        host = references.registry(reference)
        tries = retries.Retries(self._note)
        while True:
            done = docker_command.run(*arguments, context=context)
            if not done.returncode:
                return done.stdout
            # A signed address, to which a registry sends uploads, is as good as a password.
            said = re.sub(r"\?[^\s\"]+", "", docker_command.error_line(done))
            if not tries.wait_for_another(said, f"{host} failed: {said}"):
                break
        if retries.is_refusal(said):
            step = f"Run `docker login {host}` as a user who may write to {references.repository(reference)}."
            raise Refused(f"{host} refused the login: {said}", step)
        if _ABSENT.search(said):
            raise Absent(f"{host} has no {reference}.", "Check the repository and the digest.")
        raise RegistryFailed(f"{host} failed: {said}", "Check the registry, and run the command again.")
