"""The images in which a Docker daemon keeps packed layers. Each says what its layers were made from.

Docker is the only record of what it has, so nothing goes stale when an image or the cache folder is removed.
"""

import contextlib
import hashlib
import io
import json
import tarfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from imgprobe.errors import MachineLacks
from imgtool import store
from imgtool.engine import buildcache, containers
from imgtool.engine.daemon import Daemon

# A name with no host would send BuildKit to Docker Hub if the image were gone.
REPOSITORY = "localhost/imgtool-layers"
UNUSED_DAYS = 7
OCI = "application/vnd.oci.image."
_DOCKER_LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"
# The record is the image's CMD, which unlike a label does not reach the images that are built on it.
_RECORD = "imgtool-record-1"
_EMPTY_LAYER = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True)
class Blob:
    """A packed layer."""

    inputs: str
    digest: str
    diff_id: str
    size: int


class Documents(NamedTuple):
    """What describes an image, in a registry or an archive. The same values always give the same bytes."""

    manifest: bytes
    config: bytes

    @classmethod
    def of(cls, kind: str, config: object, layers: object, **more: object) -> "Documents":
        of_config = f"{OCI}config.v1+json" if kind.startswith(OCI) else "application/vnd.docker.container.image.v1+json"
        described = _descriptor(of_config, _encoded(config))
        manifest = {"schemaVersion": 2, "mediaType": kind, "config": described, "layers": layers, **more}
        return cls(_encoded(manifest), _encoded(config))


def _encoded(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _descriptor(kind: str, content: bytes) -> dict[str, Any]:
    return {"mediaType": kind, "digest": f"sha256:{hashlib.sha256(content).hexdigest()}", "size": len(content)}


@dataclass(frozen=True)
class Contents:
    media_type: str
    layers: Sequence[Mapping[str, Any]]
    config: Mapping[str, Any]
    blobs: Sequence[Blob] = ()

    @property
    def documents(self) -> Documents:
        record = [_RECORD, json.dumps(asdict(self), sort_keys=True)]
        config = {**self.config, "config": {**self.config["config"], "Cmd": record}}
        return Documents.of(self.media_type, config, self.layers)

    def with_layer(self, blob: Blob, compression: str, created_by: str) -> "Contents":
        kind = f"{OCI}layer.v1.tar+{compression}" if self.media_type.startswith(OCI) else _DOCKER_LAYER
        rootfs = {"type": "layers", "diff_ids": [*self.config["rootfs"]["diff_ids"], blob.diff_id]}
        step = {"created": self.config.get("created"), "created_by": created_by, "comment": "packed by imgtool"}
        return Contents(
            self.media_type,
            [*self.layers, {"mediaType": kind, "digest": blob.digest, "size": blob.size}],
            {**self.config, "rootfs": rootfs, "history": [*self.config["history"], step]},
            [*self.blobs, blob],
        )


@dataclass(frozen=True)
class Ready:
    name: str
    id: str
    contents: Contents


def name_of(kind: str, key: str | None = None) -> str:
    return f"{REPOSITORY}:{kind}-{(uuid.uuid4().hex if key is None else key)[:24]}"


class ReadyImages:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    def find(self, name: str) -> Ready | None:
        image = self._daemon.image(name)
        if not image or image.cmd[:1] != [_RECORD]:
            return None
        record = json.loads(image.cmd[1])
        return Ready(name, image.id, Contents(**record | {"blobs": [Blob(**each) for each in record["blobs"]]}))

    def all(self) -> list[Ready]:
        return [ready for name in self._daemon.names_in(REPOSITORY) if (ready := self.find(name))]

    def put(self, name: str, contents: Contents) -> Ready:
        """Docker must have every blob. It unpacks those that it has not unpacked on the same lower layers before."""
        archive = _Archive()
        image = archive.add_image(contents)
        try:
            self._load(name, archive.chunks(name, image))
        except MachineLacks as error:
            # Another program removed the last image with these lower layers, just after Docker had found them.
            if "parent snapshot" not in error.cause:
                raise
            self._load(name, archive.chunks(name, image))
        return Ready(name, image["digest"], contents)

    def rename(self, pulled: str, name: str) -> Ready | None:
        """Give its name to a ready image that was pulled from a cache."""
        self.use(name)
        self._daemon.tag(self._daemon.find_image(pulled), name)
        self._daemon.untag(pulled)
        return self.find(name)

    def hold(self, name: str, blobs: Sequence[Blob], chunks: Iterable[bytes]) -> None:
        """Give Docker the last blob without having it unpacked, since the layers below it may not be there yet."""
        archive = _Archive()
        image = archive.add_holder(self._daemon.architecture(), list(map(asdict, blobs)), blobs)
        self._load(name, archive.chunks(name, image, (blobs[-1], chunks)))

    def contents_of(self, manifest: Mapping[str, Any]) -> Contents:
        """Read an image that Docker has. `manifest` is the descriptor of its manifest."""
        found = self._read(manifest)
        config = self._read(found["config"])
        settings = {key: value for key, value in config["config"].items() if key != "Cmd"}
        return Contents(manifest["mediaType"], found["layers"], {**_without_own_times(config), "config": settings})

    def _read(self, descriptor: Mapping[str, Any]) -> Any:
        """Docker's API gives a manifest only in a stream of the whole image, so save one that has nothing else."""
        archive, name = _Archive(), name_of("reading")
        try:
            self._load(name, archive.chunks(name, archive.add_holder(self._daemon.architecture(), [descriptor])))
            with tarfile.open(fileobj=io.BytesIO(b"".join(self._daemon.saved(name)))) as saved:
                return json.load(saved.extractfile(_path(descriptor["digest"])) or io.BytesIO())
        finally:
            self.remove(name)

    def _load(self, name: str, archive: Iterable[bytes]) -> None:
        # Docker keeps what it has read of a broken-off archive for a day, where no command can remove it.
        with containers.uninterrupted():
            self.use(name)
            self._daemon.load(archive)

    def use(self, name: str) -> None:
        _last_use(name).touch()

    def remove(self, name: str) -> None:
        self._daemon.untag(name)
        _last_use(name).unlink(missing_ok=True)

    def remove_all(self, prefix: str) -> None:
        for path in _last_use(prefix).parent.glob(f"{_last_use(prefix).name}*"):
            self.remove(f"{REPOSITORY}:{path.name}")

    def expire(self) -> None:
        """Remove those that no build has used for a while. Docker does that for its cache, but not for images."""
        with contextlib.suppress(FileNotFoundError):
            for path in store.cache_folder("layers").iterdir():
                if time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400:
                    self.remove(f"{REPOSITORY}:{path.name}")


def _without_own_times(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give imgtool's steps the time of the base's last, since a stage from a cache may have other times than it had.

    Its image would then have another id, and a cache that a warm builder wrote would miss for every compile on it.
    """
    history = config["history"]
    first_run = next((at for at, step in enumerate(history) if buildcache.MARKER in step.get("created_by", "")), 0)
    # `USER root` comes before that.
    of_base = history[: max(first_run - 1, 0)]
    created = next((step["created"] for step in reversed(of_base) if "created" in step), "1980-01-01T00:00:00Z")
    own = [{**step, "created": created} for step in history[len(of_base) :]]
    return {**config, "created": created, "history": [*of_base, *own]}


def _last_use(name: str) -> Path:
    return store.cache_folder("layers") / name.rpartition(":")[2]


def _path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


class _Archive:
    """An OCI archive for `docker load`."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def _add(self, kind: str, value: object) -> dict[str, Any]:
        content = value if isinstance(value, bytes) else _encoded(value)
        described = _descriptor(kind, content)
        self._files[_path(described["digest"])] = content
        return described

    def _add_documents(self, kind: str, documents: Documents) -> dict[str, Any]:
        self._add("", documents.config)
        return self._add(kind, documents.manifest)

    def add_image(self, contents: Contents) -> dict[str, Any]:
        return self._add_documents(contents.media_type, contents.documents)

    def add_holder(self, cpu: str, held: Sequence[Mapping[str, Any]], blobs: Sequence[Blob] = ()) -> dict[str, Any]:
        """Add an empty image that has these as an attestation, which Docker keeps with it and does not unpack."""
        kind, layer = f"{OCI}manifest.v1+json", self._add(f"{OCI}layer.v1.tar", _EMPTY_LAYER)
        here, nowhere = {"os": "linux", "architecture": cpu}, {"os": "unknown", "architecture": "unknown"}
        config = {**here, "config": {}, "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}}
        image = self.add_image(Contents(kind, [layer], config, blobs))
        layers = [{"mediaType": "application/vnd.in-toto+json", "digest": x["digest"], "size": x["size"]} for x in held]
        rootfs = {"type": "layers", "diff_ids": [each["digest"] for each in held]}
        attached = self._add_documents(kind, Documents.of(kind, {**nowhere, "rootfs": rootfs}, layers))
        link = {"vnd.docker.reference.type": "attestation-manifest", "vnd.docker.reference.digest": image["digest"]}
        manifests = [{**image, "platform": here}, {**attached, "platform": nowhere, "annotations": link}]
        index = f"{OCI}index.v1+json"
        return self._add(index, {"schemaVersion": 2, "mediaType": index, "manifests": manifests})

    def chunks(self, name: str, image: Mapping[str, Any], *large: tuple[Blob, Iterable[bytes]]) -> Iterator[bytes]:
        index = {"schemaVersion": 2, "manifests": [{**image, "annotations": {"io.containerd.image.name": name}}]}
        files = {**self._files, "index.json": json.dumps(index).encode()}
        files["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
        members = [(_path(blob.digest), blob.size, chunks) for blob, chunks in large]
        for path, size, chunks in (*members, *((path, len(content), [content]) for path, content in files.items())):
            member = tarfile.TarInfo(path)
            member.size = size
            yield member.tobuf(tarfile.GNU_FORMAT)
            yield from filter(None, chunks)
            if padding := -size % tarfile.BLOCKSIZE:
                yield bytes(padding)
        yield _EMPTY_LAYER
