"""Talks to registries through the `docker` command, so that its logins and credential helpers serve."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from imgtool.config.platforms import Platform
from imgtool.engine import compatibility, docker_command, registry_credentials, retries
from imgtool.image import references, write_access
from imgtool.image.registry_errors import Absent, Refused, RegistryFailed, explained
from imgtool.locks import authorities


class Registry:
    def __init__(self, note: Callable[[str], None], patient: bool = True, ca_bundle: Path | None = None) -> None:
        """A patient client tries again after a temporary error."""
        self._note, self._patient, self._ca_bundle = note, patient, ca_bundle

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

    def require_write_access(self, tag: str) -> None:
        """Raise if a push to the tag is sure to fail. Nothing is written."""
        login = registry_credentials.find(tag)
        # Some registries refuse to speak of a repository that a first push would make.
        with contextlib.suppress(Absent, Refused):
            self.manifest(tag)
        if said := write_access.refusal(tag, login, self._trusted(tag)):
            raise explained(tag, said, writing=True)

    def download_size(self, reference: str, platform: Platform) -> int:
        """Return the bytes of the platform's image."""
        chosen = [digest for digest, each in self.images(reference).items() if each in (None, platform.docker)]
        return sum(self.layer_sizes(f"{references.repository(reference)}@{chosen[0]}")) if chosen else 0

    def _ask(self, reference: str, *arguments: str, context: str | None = None) -> str:
        tries = retries.Retries(self._note)
        while True:
            done = docker_command.run(*arguments, context=context, trusted=self._trusted(reference))
            if not done.returncode:
                return done.stdout
            # A signed address, to which a registry sends uploads, is as good as a password.
            said = re.sub(r"\?[^\s\"]+", "", docker_command.error_line(done))
            announcement = f"{references.registry(reference)} failed: {said}"
            if not (self._patient and tries.wait_for_another(said, announcement)):
                raise explained(reference, said, writing="push" in arguments or "create" in arguments)

    def _trusted(self, reference: str) -> Path | None:
        """`docker push` trusts the certificates in certs.d, and `docker buildx imagetools` does not look there."""
        bundles = registry_credentials.authorities(reference)
        if self._ca_bundle:
            bundles.append(self._ca_bundle)
        return authorities.extended(*bundles) if bundles else None
