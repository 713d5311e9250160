"""What each of a folder's recent images was built from. `run` reads this, and so does the next build."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from imgprobe import files
from imgtool.store import cache_folder, file_digest, history

_KEPT = 100
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class ImageInputs:
    parts: Mapping[str, Mapping[str, str]]
    """For each stage or step, this has the versions or digests of what goes into it, by name."""
    project_files: Mapping[str, str]
    """This has each file's digest, by its path in the image."""
    folders: Mapping[str, str]
    """This has the folder of this machine that each of the image's project folders was copied from."""
    dependency_files: Mapping[str, str]
    """This has the digests of the lock and the config, by their paths on this machine."""

    def changed_files(self) -> list[str]:
        return [os.path.basename(path) for path, old in self.dependency_files.items() if file_digest(Path(path)) != old]


def store(folder: Path, name: str, fingerprint: str | None, image: str, inputs: ImageInputs) -> None:
    path = _folder(folder) / f"{fingerprint or _UNKNOWN}_{_digits(image)}_{name}.json"
    files.write(path, json.dumps(asdict(inputs)))
    in_use = _digits(history.last_built(folder) or "none")
    for old in _newest_first(folder, "*.json")[_KEPT:]:
        if in_use not in old.name:
            old.unlink(missing_ok=True)


def images_with(folder: Path, fingerprint: str) -> list[str]:
    """Return the ids of the images that these very inputs gave, newest first."""
    return [f"sha256:{path.name.split('_')[1]}" for path in _newest_first(folder, f"{fingerprint}_*.json")]


def forget_fingerprints(folder: Path) -> None:
    """Keep the folder's earlier images from being reused. What they were built from stays known."""
    for path in _newest_first(folder, "*_*_*.json"):
        with contextlib.suppress(FileNotFoundError):
            path.replace(path.with_name(f"{_UNKNOWN}_{path.name.partition('_')[2]}"))


def of_image(folder: Path, image: str) -> ImageInputs | None:
    return _first_readable(_newest_first(folder, f"*_{_digits(image)}_*.json"))


def previous(folder: Path, name: str) -> ImageInputs | None:
    """Return the inputs of the last build of this name. The name changes with the targets, so any other will do."""
    return _first_readable([*_newest_first(folder, f"*_{name}.json"), *_newest_first(folder, "*.json")])


def _first_readable(paths: list[Path]) -> ImageInputs | None:
    for path in paths:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(path.read_bytes())
            return ImageInputs(**{each.name: stored[each.name] for each in fields(ImageInputs)})
    return None


def _newest_first(folder: Path, pattern: str) -> list[Path]:
    times = {}
    for path in _folder(folder).glob(pattern):
        # Another build may be removing old ones.
        with contextlib.suppress(FileNotFoundError):
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=lambda path: -times[path])


def _folder(folder: Path) -> Path:
    return cache_folder("inputs", history.key(folder))


def _digits(image: str) -> str:
    return image.removeprefix("sha256:")
