"""Gives an export the files of an image: from the engine, or straight from a registry, with no engine and no root."""

import contextlib
import gzip
import hashlib
import posixpath
import tarfile
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol

import requests
import zstandard

from imgprobe.errors import BadInput
from imgtool.config import references
from imgtool.config.platforms import Platform
from imgtool.engine.containers import read_tar
from imgtool.engine.daemon import Daemon, Image
from imgtool.registry import Registry
from imgtool.registry.errors import RegistryFailed

# Only a regular file has content, and that must be read before the next member is asked for.
Member = tuple[tarfile.TarInfo, IO[bytes] | None]

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
# Layers of wheels unpack to about twice their size, and one compressed layer is on the disk besides.
_UNPACKED_PER_BYTE = 2.5
_AGAIN = "Run the command again."


class Source(Protocol):
    @property
    def image(self) -> Image: ...

    def unpacked_size(self) -> int: ...

    def members(self, scratch: Path) -> AbstractContextManager[Iterator[Member]]:
        """Yield each path of the image once. A hard link comes after its target."""


@dataclass(frozen=True)
class InEngine:
    daemon: Daemon
    image: Image

    def unpacked_size(self) -> int:
        return self.daemon.unpacked_size(self.image)

    @contextlib.contextmanager
    def members(self, scratch: Path) -> Iterator[Iterator[Member]]:
        with self.daemon.exported(self.image) as chunks, read_tar(chunks) as archive:
            yield ((each, archive.extractfile(each) if each.isfile() else None) for each in archive)


class InRegistry:
    def __init__(self, registry: Registry, reference: str, platform: Platform, platform_was_chosen: bool) -> None:
        repository, (top, _) = references.repository(reference), registry.manifest(reference)
        listed = registry.images(f"{repository}@{top}")
        chosen = [digest for digest, each in listed.items() if each == platform.docker or len(listed) == 1]
        config = registry.config(f"{repository}@{chosen[0]}") if chosen else {}
        if not chosen or (platform_was_chosen and config.get("architecture") != platform.name):
            raise BadInput(f"{reference} has no image for {platform.docker}.", "Choose another with --platform.")
        self._registry, self._layers = registry, registry.manifest(f"{repository}@{chosen[0]}")[1]["layers"]
        self.image = Image.configured(config.get("config") or {}, config["architecture"], reference, [top, chosen[0]])

    def unpacked_size(self) -> int:
        return int(_UNPACKED_PER_BYTE * sum(layer["size"] for layer in self._layers))

    def members(self, scratch: Path) -> AbstractContextManager[Iterator[Member]]:
        return contextlib.closing(self._from_the_top(scratch))

    def _from_the_top(self, scratch: Path) -> Generator[Member, None, None]:
        merged = MergedLayers()
        for layer in reversed(self._layers):
            with tempfile.TemporaryFile(dir=scratch) as file:
                self._download(layer, file)
                yield from merged.below(file)
        yield from merged.last_links()

    def _download(self, layer: Mapping[str, Any], file: IO[bytes]) -> None:
        algorithm, _, expected = layer["digest"].partition(":")
        digest = hashlib.new(algorithm)
        try:
            for chunk in self._registry.blob(self.image.name, layer["digest"]):
                digest.update(chunk)
                file.write(chunk)
        except requests.RequestException:
            raise RegistryFailed(f"The download of a layer of {self.image.name} broke off.", _AGAIN) from None
        if digest.hexdigest() != expected:
            raise RegistryFailed(f"The layer {layer['digest']} of {self.image.name} arrived damaged.", _AGAIN)


class MergedLayers:
    """Takes an image's layers from the top down, so that each file is passed on as it is read, and none is unpacked."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._folders: set[str] = set()
        """A layer may have a path in a folder without having an entry for that folder."""
        self._removed: set[str] = set()
        self._emptied: set[str] = set()
        self._links_to_lower_layers: list[tarfile.TarInfo] = []

    def below(self, layer: IO[bytes]) -> Iterator[Member]:
        removed, emptied, given, hidden = set(), set(), set[str](), set[str]()
        orphans: dict[str, list[tarfile.TarInfo]] = {}
        for member, content in _read(layer):
            folder, name = posixpath.split(member.name)
            above = [str(each) for each in PurePosixPath(member.name).parents]
            if name == _OPAQUE:
                emptied.add(folder or ".")
            elif name.startswith(_WHITEOUT):
                removed.add(posixpath.join(folder, name.removeprefix(_WHITEOUT)))
            elif self._is_hidden(member, above):
                hidden.add(member.name)
            else:
                self._given.add(member.name)
                self._folders.update(above)
                if member.islnk() and member.linkname in hidden:
                    orphans.setdefault(member.linkname, []).append(member)
                elif member.islnk() and member.linkname not in given:
                    self._links_to_lower_layers.append(member)
                else:
                    given.add(member.name)
                    yield member, content
            if not member.isdir():
                removed.add(member.name)
        # A hard link keeps the content that its target had in this layer, which has been passed by now.
        for member, content in _read(layer) if orphans else ():
            if links := orphans.pop(member.name, None):
                yield member.replace(name=links[0].name), content
                yield from ((link.replace(linkname=links[0].name), None) for link in links[1:])
        self._removed |= removed
        self._emptied |= emptied

    def last_links(self) -> Iterator[Member]:
        return ((link, None) for link in self._links_to_lower_layers)

    def _is_hidden(self, member: tarfile.TarInfo, above: list[str]) -> bool:
        if member.name in self._given or member.name in self._removed:
            return True
        if member.name in self._folders and not member.isdir():
            return True
        return any(folder in self._removed or folder in self._emptied for folder in above)


def _read(layer: IO[bytes]) -> Iterator[Member]:
    """Names lose their leading ./ or /, and the root itself is left out."""
    layer.seek(0)
    start = layer.read(4)
    layer.seek(0)
    stream: Any = gzip.GzipFile(fileobj=layer, mode="rb") if start[:2] == b"\x1f\x8b" else layer
    if start == zstandard.FRAME_HEADER:
        stream = zstandard.ZstdDecompressor().stream_reader(layer, read_across_frames=True, closefd=False)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=2**16) as archive:
        for member in archive:
            member.name = posixpath.normpath(f"/{member.name}").lstrip("/")
            if member.islnk():
                member.linkname = posixpath.normpath(f"/{member.linkname}").lstrip("/")
            # These would override the names when the member is written again.
            member.pax_headers = {key: x for key, x in member.pax_headers.items() if key not in ("path", "linkpath")}
            if member.name:
                yield member, archive.extractfile(member) if member.isfile() else None
