"""Reads and names images in registries. The engine's command pushes and pulls their layers."""

import contextlib
import functools
import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from imgprobe.report import identity
from imgtool import process
from imgtool.access import indexes
from imgtool.config import references
from imgtool.config.platforms import Platform
from imgtool.engine import client
from imgtool.engine.daemon import Daemon, Image
from imgtool.registry import api, errors
from imgtool.registry.api import HelperFailed, Repository, RequestFailed
from imgtool.registry.errors import Absent, Refused, RegistryFailed, explained

_T = TypeVar("_T")
_OCI_INDEX = "application/vnd.oci.image.index.v1+json"
_OCI_IMAGE = "application/vnd.oci.image.manifest.v1+json"
_DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
_DOCKER_IMAGE = "application/vnd.docker.distribution.manifest.v2+json"
_ACCEPT = {"Accept": ", ".join((_OCI_INDEX, _OCI_IMAGE, _DOCKER_INDEX, _DOCKER_IMAGE))}


class _Manifest(NamedTuple):
    raw: bytes
    """These very bytes are what its digest names."""

    @property
    def digest(self) -> str:
        return "sha256:" + hashlib.sha256(self.raw).hexdigest()

    @property
    def content(self) -> dict[str, Any]:
        return dict(json.loads(self.raw))

    @property
    def media_type(self) -> str:
        return str(self.content.get("mediaType") or (_OCI_INDEX if "manifests" in self.content else _OCI_IMAGE))


class Registry:
    def __init__(self, note: Callable[[str], None], patient: bool = True, ca_bundle: Path | None = None) -> None:
        """A patient client tries again after a temporary error."""
        self._note, self._patient, self._ca_bundle = note, patient, ca_bundle
        self._repositories: dict[tuple[str, int], Repository] = {}

    def push(self, tag: str, context: str | None) -> str:
        """Returns the digest that the registry was given. The tag is written last, once every layer is there."""
        said = self._transfer("push", tag, context=context)
        return str(re.findall(r"sha256:[0-9a-f]{64}", said)[-1])

    def pull(self, reference: str, platform: Platform | None = None) -> None:
        self._transfer("pull", reference, "--quiet", *([f"--platform={platform.docker}"] if platform else []), "--")

    def pull_with_progress(self, reference: str) -> None:
        """The engine shows its progress and any error on standard error."""
        engine, trusted = client.current(), self._trusted(reference)
        command = [engine.program, *engine.transfer("pull", reference), "--", reference]
        env = {"SSL_CERT_FILE": str(trusted)} if trusted else {}
        with process.start(*command, env=env, remedy=engine.remedy, stdout=2) as pull:
            if pull.wait():
                raise RegistryFailed(f"{reference} could not be pulled.", "Fix the error above, and try again.")

    def manifest(self, reference: str) -> tuple[str, dict[str, Any]]:
        """Return the manifest's digest and its content."""
        found = self._manifest(reference)
        return found.digest, found.content

    def images(self, reference: str) -> dict[str, str | None]:
        """Map the digest of each image that the reference names to its platform, if an index gives one."""
        digest, found = self.manifest(reference)
        if "manifests" not in found:
            return {digest: None}
        listed = {each["digest"]: each.get("platform", {}) for each in found["manifests"]}
        # An attestation has the platform unknown/unknown.
        return {key: f"{x.get('os')}/{x.get('architecture')}" for key, x in listed.items() if x.get("os") != "unknown"}

    def layer_sizes(self, reference: str) -> list[int]:
        manifests = (self.manifest(_beside(reference, each))[1] for each in self.images(reference))
        return [layer["size"] for each in manifests for layer in each["layers"]]

    def download_size(self, reference: str, platform: Platform) -> int:
        """Return the bytes of the platform's image."""
        chosen = [digest for digest, each in self.images(reference).items() if each in (None, platform.docker)]
        return sum(self.layer_sizes(_beside(reference, chosen[0]))) if chosen else 0

    def labels(self, reference: str) -> list[dict[str, str]]:
        """Return the labels of each platform's image."""
        configs = (self.config(_beside(reference, each)) for each in self.images(reference))
        return [(each.get("config") or {}).get("Labels") or {} for each in configs]

    def name(self, tag: str, sources: Sequence[str]) -> str:
        """Points a tag at one digest, or at a new index of several. Returns the digest that it then has."""
        manifest = self._manifest(sources[0]) if len(sources) == 1 else self._index_of(sources)
        for source in sources:
            if references.repository(source) != references.repository(tag):
                self._copy(source, tag)
        self._put(tag, manifest)
        if self._manifest(tag).digest != manifest.digest:
            raise RegistryFailed(
                f"{tag} was moved, but now names other images.",
                "Stop whatever else is pushing to that tag, and try again.",
            )
        return manifest.digest

    def blob(self, reference: str, digest: str) -> Iterator[bytes]:
        """Yield a blob of the reference's repository. Several threads may do so at once."""
        get = functools.partial(self._repository(reference).send, "GET", f"blobs/{digest}", stream=True)
        with self._persistently(reference, get, writing=False) as download:
            yield from download.iter_content(2**20)

    def put_image(self, tag: str, manifest: bytes, config: bytes) -> None:
        """The repository must have the layers."""
        repository, headers = self._repository(tag), {"Content-Type": "application/octet-stream"}

        def upload() -> None:
            place = repository.send("POST", "blobs/uploads/").headers["Location"]
            repository.send("PUT", place, data=config, params={"digest": _Manifest(config).digest}, headers=headers)

        self._persistently(tag, upload, writing=True)
        self._put(tag, _Manifest(manifest))

    def require_write_access(self, tag: str) -> None:
        """Raise if a push to the tag is sure to fail. It begins an upload and cancels it, so nothing is written."""
        # A credential helper that fails would stop Docker, even where the registry asks for no login.
        api.find_logins(tag)
        # Some registries refuse to speak of a repository that a first push would make.
        with contextlib.suppress(Absent, Refused):
            self.manifest(tag)
        repository = self._repository(tag)
        try:
            upload = repository.send("POST", "blobs/uploads/")
        except RequestFailed as error:
            if error.status in (401, 403, 405) or "NAME_UNKNOWN" in error.said:
                raise explained(tag, error.said, writing=True) from None
        else:
            with contextlib.suppress(RequestFailed, KeyError):
                repository.send("DELETE", upload.headers["Location"])

    def _manifest(self, reference: str) -> _Manifest:
        version = references.version(reference)
        found = _Manifest(self._read(reference, f"manifests/{version}"))
        with contextlib.suppress(ValueError, TypeError):
            is_asked_for = found.digest == version or not version.startswith("sha256:")
            if is_asked_for and ("manifests" in found.content or {"config", "layers"} <= found.content.keys()):
                return found
        cause = f"What {references.registry(reference)} sent is not the manifest of {reference}."
        raise RegistryFailed(cause, "Check the registry's address, and any proxy before it.")

    def config(self, image: str) -> dict[str, Any]:
        return dict(json.loads(self._read(image, f"blobs/{self._manifest(image).content['config']['digest']}")))

    def _index_of(self, sources: Sequence[str]) -> _Manifest:
        entries = [entry for source in sources for entry in self._index_entries(source)]
        kind = _DOCKER_INDEX if all(each["mediaType"] == _DOCKER_IMAGE for each in entries) else _OCI_INDEX
        return _Manifest(json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": entries}, indent=2).encode())

    def _index_entries(self, source: str) -> Iterator[dict[str, Any]]:
        found = self._manifest(source)
        if "manifests" in found.content:
            yield from found.content["manifests"]
        else:
            platform = {key: x for key, x in self.config(source).items() if key in ("os", "architecture", "variant")}
            yield {"mediaType": found.media_type, "digest": found.digest, "size": len(found.raw), "platform": platform}

    def _copy(self, source: str, place: str) -> None:
        """Give the repository of `place` the source's manifest by digest, after all that it refers to."""
        found = self._manifest(source)
        for each in found.content.get("manifests", ()):
            self._copy(_beside(source, each["digest"]), place)
        if "manifests" not in found.content:
            for blob in (found.content["config"], *found.content["layers"]):
                copy = functools.partial(_copy_blob, blob, self._repository(source), self._repository(place))
                self._persistently(place, copy, writing=True)
        self._put(_beside(place, found.digest), found)

    def _put(self, reference: str, manifest: _Manifest) -> None:
        path, headers = f"manifests/{references.version(reference)}", {"Content-Type": manifest.media_type}
        repository = self._repository(reference)
        self._persistently(reference, lambda: repository.send("PUT", path, data=manifest.raw, headers=headers), True)

    def _read(self, reference: str, path: str) -> bytes:
        repository = self._repository(reference)
        return self._persistently(reference, lambda: repository.send("GET", path, headers=_ACCEPT).content, False)

    def _transfer(self, verb: str, reference: str, *flags: str, context: str | None = None) -> str:
        arguments = [*client.current().transfer(verb, reference), *flags, reference]

        def attempt() -> str:
            done = client.run(*arguments, context=context, trusted=self._trusted(reference))
            if done.returncode:
                raise RequestFailed(client.error_line(done))
            return done.stdout

        return self._persistently(reference, attempt, writing=verb == "push")

    def _persistently(self, reference: str, attempt: Callable[[], _T], writing: bool) -> _T:
        tries = errors.Retries(self._note)
        while True:
            try:
                return attempt()
            except RequestFailed as error:
                # A signed address, to which a registry sends uploads, is as good as a password.
                said = re.sub(r"\?[^\s\"]+", "", error.said)
            except HelperFailed as error:
                raise RegistryFailed(error.cause, error.next_step) from None
            announcement = f"{references.registry(reference)} failed: {said}"
            if not (self._patient and tries.wait_for_another(said, announcement)):
                raise explained(reference, said, writing)

    def _repository(self, reference: str) -> Repository:
        """Each thread has its own, with its connection and its token."""
        name = references.repository(reference)
        if (key := (name, threading.get_ident())) not in self._repositories:
            self._repositories[key] = Repository(name, self._trusted(name))
        return self._repositories[key]

    def _trusted(self, reference: str) -> Path | None:
        bundles = api.authorities(reference)
        if self._ca_bundle:
            bundles.append(self._ca_bundle)
        return indexes.extended_bundle(*bundles) if bundles else None


def _beside(reference: str, digest: str) -> str:
    return f"{references.repository(reference)}@{digest}"


def _copy_blob(blob: Mapping[str, Any], source: Repository, target: Repository) -> None:
    """Within a registry it is linked, if the registry agrees. Otherwise it streams through this machine."""
    path = f"blobs/{blob['digest']}"
    with contextlib.suppress(RequestFailed):
        target.send("HEAD", path)
        return
    if source.host == target.host:
        link = {"mount": blob["digest"], "from": source.path}
        upload = target.send("POST", "blobs/uploads/", params=link, reading=source)
    else:
        upload = target.send("POST", "blobs/uploads/")
    if upload.status_code != 201:
        with source.send("GET", path, stream=True, headers={"Accept-Encoding": "identity"}) as download:
            # requests takes the Content-Length from this. Not every registry takes an upload without one.
            body: Any = download.raw
            body.len = blob["size"]
            options: Any = {
                "params": {"digest": blob["digest"]},
                "headers": {"Content-Type": "application/octet-stream"},
            }
            target.send("PUT", upload.headers["Location"], data=body, **options)


def find_or_pull(daemon: Daemon, name: str, note: Callable[[str], None]) -> Image:
    if identity.digest_in(name) and references.named_registry(name) and not daemon.image(name):
        note(f"Pulling {name}.")
        Registry(note).pull(name)
    return daemon.find_image(name)
