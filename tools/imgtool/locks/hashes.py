"""Checks a file's hash on this machine, where a build cannot: by reading the file, or by downloading it."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import requests

from imgprobe import files
from imgprobe.errors import BadInput, MachineLacks
from imgtool import store
from imgtool.access import placeholders
from imgtool.access.indexes import Access
from imgtool.locks import CHECKED_IN_BUILD, File, Package

Hash = tuple[str, str]
"""A hash is an algorithm and a digest."""


def only_allowed(package: Package, allowed: Collection[Hash], access: Access) -> Package:
    """`uv pip compile` ignores `--hash`, with which a file promises that nothing else is installed."""
    if not allowed or not package.files:
        return package

    def is_allowed(file: File) -> bool:
        unknown = {algorithm for algorithm, _ in allowed} - file.hashes.keys()
        return any(each in allowed for each in file.hashes.items()) or bool(
            unknown and any(each in allowed for each in _measured(file, unknown, access).items())
        )

    wheels = tuple(filter(is_allowed, package.wheels))
    sdist = package.sdist
    # An sdist is not downloaded to be checked if a wheel is installed in its place.
    if sdist and not (any(each in allowed for each in sdist.hashes.items()) if wheels else is_allowed(sdist)):
        sdist = None
    if not wheels and not sdist:
        raise BadInput(
            f"No file of {package.name} {package.version} for this platform has a hash that the requirements allow.",
            "Check the package index, and then write the hashes again.",
        )
    return replace(package, wheels=wheels, sdist=sdist)


def completed(package: Package, access: Access) -> Package:
    """Return the package with a hash that the build can check for each file that it may install."""

    def with_hash(file: File) -> File:
        if file.hashes.keys() & CHECKED_IN_BUILD:
            return file
        measured = _measured(file, {"sha256", *file.hashes}, access)
        _require(file, measured)
        return replace(file, sha256=measured["sha256"], other_hash=None)

    require_local_source(package)
    if package.wheels:
        sdist = package.sdist if package.sdist and package.sdist.hashes else None
        return replace(package, wheels=tuple(map(with_hash, package.wheels)), sdist=sdist)
    return replace(package, sdist=package.sdist and with_hash(package.sdist))


def require_local_source(package: Package) -> None:
    """A build checks each wheel and each download, but only unpacks a source archive from this machine."""
    file = None if package.wheels else package.sdist
    if file and file.local and Path(file.local).is_file():
        _require(file, _computed(file, file.hashes.keys(), Access()))


def _require(file: File, measured: dict[str, str]) -> None:
    for algorithm, digest in file.hashes.items():
        if measured[algorithm] != digest:
            raise BadInput(
                f"{file.local or file.url} does not have the {algorithm} hash that the lock gives it.",
                "Restore that file. If it was meant to change, write the lock again.",
            )


def _measured(file: File, algorithms: Collection[str], access: Access) -> dict[str, str]:
    """One hash of a file fixes all its others, so those are kept, and it is downloaded once."""
    if not file.sha256 or not (file.sha256 + "".join(algorithms)).replace("_", "").isalnum():
        return _computed(file, algorithms, access)
    kept = {algorithm: store.cache_folder("hashes") / f"{file.sha256}.{algorithm}" for algorithm in algorithms}
    if not all(path.is_file() for path in kept.values()):
        measured = _computed(file, {"sha256", *algorithms}, access)
        _require(file, measured)
        for algorithm, path in kept.items():
            files.write(path, measured[algorithm])
    return {algorithm: path.read_text() for algorithm, path in kept.items()}


def _computed(file: File, algorithms: Collection[str], access: Access) -> dict[str, str]:
    if unknown := [each for each in algorithms if each not in hashlib.algorithms_guaranteed or "shake" in each]:
        raise BadInput(f"{file.name} has a {unknown[0]} hash, which imgtool cannot check.", "Give it a sha256 hash.")
    hashers = {algorithm: hashlib.new(algorithm) for algorithm in algorithms}
    try:
        for block in blocks(file, access):
            for hasher in hashers.values():
                hasher.update(block)
    except OSError as error:
        raise MachineLacks(
            access.redact(f"{file.local or file.url} cannot be read to find its hash: {error}"),
            "Check that it exists, and the network and logins.",
        ) from None
    return {algorithm: hasher.hexdigest() for algorithm, hasher in hashers.items()}


def blocks(file: File, access: Access) -> Iterator[bytes]:
    if file.local:
        with open(file.local, "rb") as stream:
            yield from iter(lambda: stream.read(2**20), b"")
        return
    placeholders.needed_by([file.url])
    url, verify = placeholders.expanded(file.url), str(access.ca_bundle) if access.ca_bundle else True
    plain = {"Accept-Encoding": "identity"}
    with requests.get(url, headers=plain, auth=access.login_for(url), verify=verify, stream=True, timeout=60) as reply:
        reply.raise_for_status()
        yield from reply.iter_content(2**20)
