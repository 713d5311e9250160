"""The parts of an image's name."""

import hashlib
import ipaddress
import re
from urllib.parse import urlsplit

_LONGEST_TAG = 128


def split(reference: str) -> tuple[str, str | None]:
    """Return the repository, and the tag if there is one. A digest is dropped."""
    name = reference.partition("@")[0]
    repository, colon, tag = name.rpartition(":")
    return (repository, tag) if colon and "/" not in tag else (name, None)


def repository(reference: str) -> str:
    return split(reference)[0]


def version(reference: str) -> str:
    """Return what a registry is asked for: the digest, or else the tag."""
    return reference.partition("@")[2] or split(reference)[1] or "latest"


def named_registry(reference: str) -> str | None:
    first, slash, _ = reference.partition("/")
    return first if slash and (first == "localhost" or re.search(r"[.:]", first)) else None


def registry(reference: str) -> str:
    return named_registry(reference) or "docker.io"


def suffixed(reference: str, suffix: str) -> str:
    name, tag = split(reference)
    return f"{name}:{tag}-{suffix}" if tag else f"{name}:{suffix}"


def as_tag(text: str) -> str:
    """Turn any text into a valid tag. Different texts give different tags."""
    tag = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).lstrip(".-")
    if tag == text and len(tag) <= _LONGEST_TAG:
        return tag
    return f"{tag[: _LONGEST_TAG - 9]}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}".lstrip("-")


def familiar(reference: str) -> str:
    """Return the name as `docker images` lists it."""
    name, tag = split(reference)
    return f"{shortened(name)}:{tag or 'latest'}"


def shortened(reference: str) -> str:
    return re.sub(r"^docker\.io/(library/)?", "", reference)


def is_loopback(host: str) -> bool:
    name = urlsplit(f"//{host}").hostname or ""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
