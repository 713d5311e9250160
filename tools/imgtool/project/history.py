"""What imgtool remembers between runs: the images that it built, each folder's last, and what they passed."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from imgprobe import findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgtool import resources


def key(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]


def remember(folder: Path, image: str) -> None:
    write(resources.cache_folder("last-built") / key(folder), image)


def last_built(folder: Path) -> str | None:
    path = resources.cache_folder("last-built") / key(folder)
    if not path.is_file():
        return None
    name = path.read_text(errors="replace").strip()
    # A damaged record counts as none, and the next build writes it again.
    return name if re.fullmatch(r"[\w.:/@\[\]-]+", name, re.ASCII) else None


def image_or_last_built(name: str | None, folder: Path) -> str:
    if name is None and not (name := last_built(folder)):
        raise BadInput(f"No image has been built in {folder.resolve()}.", "Name an image or a --venv, or build first.")
    return name


def record(image: str, tag: str | None = None) -> None:
    """Labels cannot say that an image is imgtool's own, since every image built on it inherits them."""
    with _record_of(image).open("a") as file:
        if tag:
            file.write(f"{tag}\n")


def recorded(image: str) -> set[str] | None:
    """Return the tags that imgtool gave the image, or None if it did not build it."""
    path = _record_of(image)
    return set(path.read_text(errors="replace").split()) if path.is_file() else None


def forget(image: str) -> None:
    _record_of(image).unlink(missing_ok=True)
    shutil.rmtree(folder_of(image), ignore_errors=True)
    for path in resources.cache_folder("verified").glob(f"{_record_of(image).name}-*"):
        path.unlink(missing_ok=True)


def folder_of(image: str) -> Path:
    """An image's id fixes its content, so what is learnt of it here stays true."""
    return resources.cache_folder("images", image.removeprefix("sha256:"))


def remembered(image: str, name: str, find_out: Callable[[], object]) -> Any:
    path = folder_of(image) / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text = json.dumps(find_out())
    write(path, text)
    return json.loads(text)


def latest_findings(image: str) -> list[Finding]:
    with contextlib.suppress(OSError, ValueError):
        return findings.from_json((folder_of(image) / "findings.json").read_bytes())
    return []


def add_findings(image: str, found: Sequence[Finding]) -> None:
    """A probe's new findings for a target replace its old ones, but a run with no GPU leaves a GPU's as they are."""
    earlier = latest_findings(image)
    on_gpu = {(each.probe, each.arch) for each in earlier if each.level == "ran-on-gpu"}
    kept = on_gpu - {(each.probe, each.arch) for each in found if each.level == "ran-on-gpu"}
    replaced = {(each.probe, each.arch) for each in found} - kept
    merged = [each for each in earlier if (each.probe, each.arch) not in replaced]
    merged += [each for each in found if (each.probe, each.arch) in replaced]
    write(folder_of(image) / "findings.json", findings.to_json(merged))


def keep_findings(image: str, conditions: object, found: Sequence[Finding]) -> None:
    write(_findings_of(image, conditions), findings.to_json(found))


def kept_findings(image: str, conditions: object) -> list[Finding] | None:
    with contextlib.suppress(OSError, ValueError):
        return findings.from_json(_findings_of(image, conditions).read_bytes())
    return None


def _record_of(image: str) -> Path:
    return resources.cache_folder("built") / image.removeprefix("sha256:")


def _findings_of(image: str, conditions: object) -> Path:
    digest = hashlib.sha256(json.dumps(conditions).encode()).hexdigest()[:16]
    return resources.cache_folder("verified") / f"{_record_of(image).name}-{digest}.json"


def write(path: Path, text: str) -> None:
    """Write the file atomically, since another build may be reading."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)
