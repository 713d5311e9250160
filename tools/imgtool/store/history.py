"""What imgtool remembers between runs: the images that it built, each folder's last, and what they passed."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from imgprobe import files, findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool import store


def key(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]


def remember(folder: Path, image: str) -> None:
    files.write(store.cache_folder("last-built") / key(folder), image)
    files.write(store.cache_folder("folders") / key(folder), os.fsencode(folder.resolve()))
    (store.cache_folder("last-failed") / key(folder)).unlink(missing_ok=True)


def remember_failed(folder: Path, image: str) -> None:
    files.write(store.cache_folder("last-failed") / key(folder), image)


def last_failed(folder: Path) -> str | None:
    """Return the image of the folder's last build, if that failed verification."""
    name = store.read(store.cache_folder("last-failed") / key(folder)).strip()
    return name if re.fullmatch(r"sha256:\w+", name, re.ASCII) else None


def last_built_anywhere() -> set[str]:
    """Return the image that `run` would take in each folder, unless that folder is known to be gone."""
    folders = {
        path: store.read(store.cache_folder("folders") / path.name)
        for path in store.cache_folder("last-built").iterdir()
    }
    return {store.read(path).strip() for path, folder in folders.items() if not folder or os.path.isdir(folder)}


def last_built(folder: Path) -> str | None:
    name = store.read(store.cache_folder("last-built") / key(folder)).strip()
    return name if re.fullmatch(r"[\w.:/@\[\]-]+", name, re.ASCII) else None


def image_or_last_built(name: str | None, folder: Path) -> str:
    if name is None and not (name := last_built(folder)):
        if last_failed(folder):
            raise BadInput(
                f"No image of {folder.resolve()} has passed verification.",
                "`imgtool shell` opens the one that failed. Fix what the build reported, and build again.",
            )
        raise BadInput(f"No image has been built in {folder.resolve()}.", "Name an image or a --venv, or build first.")
    return name


def attempted(folder: Path) -> set[str]:
    """Return the wheels that the folder's builds have set out to install, whether or not an image came of it."""
    return set(store.read(store.cache_folder("attempted") / key(folder)).split())


def add_attempted(folder: Path, wheels: set[str]) -> None:
    files.write(store.cache_folder("attempted") / key(folder), "\n".join(sorted(attempted(folder) | wheels)))


def record(image: str, tag: str | None = None) -> None:
    """Labels cannot say that an image is imgtool's own, since every image built on it inherits them."""
    known = recorded(image)
    if known is None or (tag and tag not in known):
        files.write(_record_of(image), "\n".join(sorted(filter(None, {*(known or ()), tag}))))


def recorded(image: str) -> set[str] | None:
    """Return the tags that imgtool gave the image, or None if it did not build it."""
    path = _record_of(image)
    return set(path.read_text(errors="replace").split()) if path.is_file() else None


def forget(image: str) -> None:
    _record_of(image).unlink(missing_ok=True)
    shutil.rmtree(folder_of(image), ignore_errors=True)
    withdraw_passes(image)


def withdraw_passes(image: str) -> None:
    """Have the next build verify the image again, under whichever conditions it passed before."""
    for path in store.cache_folder("verified").glob(f"{_record_of(image).name}-*"):
        if path.suffix == ".results":
            _results_at(store.read(path)).unlink(missing_ok=True)
        path.unlink(missing_ok=True)


def folder_of(image: str) -> Path:
    """An image's id fixes its content, so what is learnt of it here stays true."""
    return store.cache_folder("images", image.removeprefix("sha256:"))


def remembered(image: str, name: str, find_out: Callable[[], object]) -> Any:
    path = folder_of(image) / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text = json.dumps(find_out())
    files.write(path, text)
    return json.loads(text)


def latest_findings(image: str) -> list[Finding]:
    return _findings_in(folder_of(image) / "findings.json")


def add_findings(image: str, found: Sequence[Finding]) -> None:
    """A probe's new findings for a target replace its old ones, but a run with no GPU leaves a GPU's as they are."""
    if not findings.ok(found):
        withdraw_passes(image)
    earlier = latest_findings(image)
    on_gpu = {(each.probe, each.arch) for each in earlier if each.level == "ran-on-gpu"}
    kept = on_gpu - {(each.probe, each.arch) for each in found if each.level == "ran-on-gpu"}
    replaced = {(each.probe, each.arch) for each in found} - kept
    merged = [each for each in earlier if (each.probe, each.arch) not in replaced]
    merged += [each for each in found if (each.probe, each.arch) in replaced]
    files.write(folder_of(image) / "findings.json", findings.to_json(merged))


def withdraw_if_failed(found: Sequence[Finding]) -> None:
    """A report from a cluster names its image by digests, of which one may be its id here."""
    if findings.ok(found):
        return
    for digest in {digest for each in found if each.id == "check.image" for digest in each.details.digests}:
        # The cache may be read-only, and then no build can use it either.
        with contextlib.suppress(OSError):
            withdraw_passes(digest)


def keep_findings(image: str, conditions: object, found: Sequence[Finding]) -> None:
    files.write(_findings_of(image, conditions), findings.to_json(found))


def kept_findings(image: str, conditions: object) -> list[Finding]:
    return _findings_in(_findings_of(image, conditions))


def _findings_in(path: Path) -> list[Finding]:
    with contextlib.suppress(OSError, ValueError):
        return findings.from_json(path.read_bytes())
    return []


def keep_results(image: str, key: str, text: str) -> None:
    """Images that differ only in their top layers share a key. A failure of any of them withdraws the results."""
    files.write(store.cache_folder("verified") / f"{_record_of(image).name}-{key}.results", key)
    files.write(_results_at(key), text)


def kept_results(key: str) -> str:
    with contextlib.suppress(ValueError):
        return json.dumps(dict(json.loads(store.read(_results_at(key)))))
    return ""


def _results_at(key: str) -> Path:
    return store.cache_folder("results") / f"{key}.json"


def _record_of(image: str) -> Path:
    return store.cache_folder("built") / image.removeprefix("sha256:")


def _findings_of(image: str, conditions: object) -> Path:
    return store.cache_folder("verified") / f"{_record_of(image).name}-{store.digest(conditions)[:16]}.json"
