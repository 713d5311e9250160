"""What buildx is asked to build, and with which caches, as a bake file or as the arguments of a plain build."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from imgprobe.errors import BadInput
from imgtool.config import references
from imgtool.config.platforms import Platform
from imgtool.config.schema import REFERENCE
from imgtool.engine.client import csv_field
from imgtool.plan import NEWLINE

Compression = Literal["zstd", "gzip"]

# BuildKit keeps these arguments out of the cache key and the image's history.
PROXIES = [form for name in ("http_proxy", "https_proxy", "no_proxy") for form in (name, name.upper())]

# The default mode exports the image's own layers, and those contain every install and compile.
# Not every registry takes a cache as a manifest list. A cache that cannot be written is no reason to lose a build.
_EXPORT = "image-manifest=true,oci-mediatypes=true,ignore-error=true"


@dataclass(frozen=True)
class Options:
    compression: Compression | None = "zstd"
    """None leaves the layers that exist as they are."""
    network: str | None = None
    ca_bundle: Path | None = None
    netrc: str = field(default="", repr=False)
    secrets: Mapping[str, str | Path] = field(default_factory=dict)
    """Each secret's id maps to an environment variable's name or to a file."""
    ssh: bool = False
    platform: Platform | None = None
    provenance: bool = False
    repository: str | None = None
    """The image is pushed here by digest alone. With None, it goes to the Docker daemon."""
    tags: Sequence[str] = ()
    cache_from: Sequence[str] = ()
    cache_to: Sequence[str] = ()
    afresh: Sequence[str] = ()
    """These stages run again even if they are cached."""
    pull: bool = False
    no_cache: bool = False
    folder: Path | None = None
    """The last stage's files are written here, and no image is made."""
    stage: str | None = None
    """This stage is built in place of the last."""
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """Each of these stages is replaced by an image of the Docker daemon's."""
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def secret_mounts(self) -> list[str]:
        sources = {**({"ca": self.ca_bundle} if self.ca_bundle else {}), **self.secrets}
        return [
            f"id={id}," + csv_field(f"{'src' if isinstance(source, Path) else 'env'}={source}")
            for id, source in sources.items()
        ]

    @property
    def layer_format(self) -> str:
        settings = ""
        if self.compression == "gzip":
            # Without force, BuildKit reuses a layer in whichever compression it was first made.
            settings += ",compression=gzip,compression-level=1,force-compression=true"
        if self.compression == "zstd":
            # With force, the base's gzip layers would be rewritten, and nodes that have them would pull them again.
            settings += ",compression=zstd,compression-level=1"
        if self.compression != "gzip":
            # Under Docker's media types, a zstd layer can be pushed, and then Docker cannot pull it.
            settings += ",oci-mediatypes=true"
        return settings

    @property
    def output(self) -> str:
        if self.folder:
            return f"type=local,{csv_field(f'dest={self.folder}')}"
        # From BuildKit 0.32, provenance is by default in a form that GitLab's registry rejects.
        settings = self.layer_format + (",oci-artifact=false" if self.provenance else "")
        if self.repository:
            return f"type=image,name={self.repository},push=true,push-by-digest=true{settings}"
        return f"type={'image' if self.tags else 'docker'}{settings}"


@dataclass(frozen=True)
class BakeTarget:
    name: str
    context: Path
    options: Options

    @property
    def netrc_variable(self) -> str:
        return "IMGTOOL_SECRET_NETRC_" + self.name.encode().hex().upper()

    @property
    def needs_newline(self) -> bool:
        return f"ARG {NEWLINE}" in (self.context / "Dockerfile").read_text("utf-8")


def arguments(target: BakeTarget) -> list[str]:
    """Return the arguments with which `docker buildx build` builds the context, except for index credentials."""
    options = target.options
    found = [f"--output={options.output}"]
    if options.network:
        found.append(f"--network={options.network}")
    if options.ssh:
        found.append("--ssh=default")
    found += [f"--secret={each}" for each in options.secret_mounts]
    if target.needs_newline:
        found.append(f"--build-arg={NEWLINE}=\n")
    found += [f"--build-arg={name}" for name in PROXIES if os.environ.get(name)]
    if options.platform:
        found.append(f"--platform={options.platform.docker}")
    return found


def text(targets: Sequence[BakeTarget], groups: Mapping[str, Sequence[str]] | None = None) -> str:
    """The bake file contains no secret: proxies and logins are read from the environment as it is built."""
    proxies = [name for name in PROXIES if os.environ.get(name)]
    named = {"default": [target.name for target in targets], **(groups or {})}
    document = {
        "variable": {name: {"default": ""} for name in proxies},
        "group": {name: {"targets": members} for name, members in named.items()},
        "target": {target.name: _definition(target, proxies) for target in targets},
    }
    return json.dumps({key: value for key, value in document.items() if value}, indent=2)


def networks(targets: Sequence[BakeTarget]) -> str:
    """Return a Compose file, which before buildx 0.17 is the only way to give bake a network."""
    builds = {x.name: {"build": {"context": ".", "network": x.options.network}} for x in targets if x.options.network}
    return json.dumps({"services": builds}) if builds else ""


def _definition(target: BakeTarget, proxies: Sequence[str]) -> dict[str, Any]:
    options = target.options
    secrets = options.secret_mounts
    if options.netrc:
        secrets.append(f"id=netrc,env={target.netrc_variable}")
    lists = {
        "platforms": [options.platform.docker] if options.platform else [],
        "tags": options.tags,
        "secret": secrets,
        "ssh": ["default"] if options.ssh else [],
        "no-cache-filter": options.afresh,
        "cache-from": options.cache_from,
        # In the image's own format, the cache is the same blobs, and nothing is compressed twice.
        "cache-to": [each if "compression=" in each else each + options.layer_format for each in options.cache_to],
        # The fuller mode would record build arguments, and a proxy's address may contain a password.
        "attest": [f"type=provenance,{'mode=min' if options.provenance else 'disabled=true'}"],
        "output": [options.output],
    }
    arguments = {name: f"${{{name}}}" for name in proxies} | ({NEWLINE: "\n"} if target.needs_newline else {})
    fields = {
        "context": _literal(str(target.context)),
        "network": _literal(options.network or ""),
        "args": arguments,
        "target": options.stage,
        "contexts": {stage: f"docker-image://{image}" for stage, image in options.stand_ins.items()},
        "labels": dict(options.labels),
        "pull": options.pull,
        "no-cache": options.no_cache,
        **{key: list(map(_literal, values)) for key, values in lists.items()},
    }
    return {key: value for key, value in fields.items() if value}


def _literal(text: str) -> str:
    """bake reads even a JSON string as a template."""
    return re.sub(r"([$%])\{", r"\1\1{", text)


@dataclass(frozen=True)
class CachePlace:
    kind: Literal["raw", "folder", "registry"]
    address: str
    """This is buildx's own text, a folder's path, or a repository with a tag."""

    def for_buildx(self, folder_key: str) -> str:
        if self.kind == "folder":
            return f"type=local,{csv_field(f'{folder_key}={self.address}')}"
        return self.address if self.kind == "raw" else f"type=registry,ref={self.address}"


@dataclass(frozen=True)
class Caches:
    read: Sequence[str] = ()
    written: Sequence[str] = ()
    branch: str = "main"
    main: str = "main"

    def __post_init__(self) -> None:
        for place in (*self.read, *self.written):
            if not (_is_raw(place) or _is_folder(place) or ("/" in place and re.fullmatch(REFERENCE, place))):
                raise BadInput(
                    f"{place!r} is not a cache.",
                    "Give a repository such as registry.example/team/cache, or a folder that begins with / or ./.",
                )

    def sources(self, target: str) -> list[str]:
        return [each.for_buildx("src") for each in self.read_places(target)]

    def destinations(self, target: str) -> list[str]:
        places = self.written_places(target)
        return [each.for_buildx("dest") + ("" if each.kind == "raw" else f",{_EXPORT}") for each in places]

    def read_places(self, target: str) -> list[CachePlace]:
        branches = dict.fromkeys((self.branch, self.main))
        return list(dict.fromkeys(_place(x, f"{branch}.{target}") for branch in branches for x in self.read))

    def written_places(self, target: str) -> list[CachePlace]:
        return [_place(each, f"{self.branch}.{target}") for each in self.written]

    @property
    def has_raw(self) -> bool:
        return any(map(_is_raw, (*self.read, *self.written)))


def _is_raw(place: str) -> bool:
    return place.startswith("type=")


def _is_folder(place: str) -> bool:
    return place.startswith(("/", ".", "~"))


def _place(given: str, name: str) -> CachePlace:
    if _is_raw(given):
        return CachePlace("raw", given)
    if _is_folder(given):
        return CachePlace("folder", os.path.join(os.path.abspath(os.path.expanduser(given)), references.as_tag(name)))
    repository, prefix = references.split(given)
    return CachePlace("registry", f"{repository}:{references.as_tag(f'{prefix}-{name}' if prefix else name)}")
