"""What an image built by imgtool records about itself, for the probes that run inside it with no engine to ask."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from imgprobe import files, findings
from imgprobe.errors import BadInput
from imgprobe.findings import Finding

SCHEMA = 1
PATH = "/etc/imgtool/manifest.json"
COMMANDS_PATH = "/etc/imgtool/commands.json"
PATCH_REPORT_PATH = "/etc/imgtool/patch.json"
SOURCE_PATH = "/etc/imgtool/source.json"


@dataclass(frozen=True)
class Manifest:
    arch: str
    venvs: tuple[str, ...]


def record(arch: str, venvs: Sequence[str], patched: Sequence[Finding]) -> None:
    """Written as an image is built or patched. Any venvs that it listed before stay listed."""
    earlier = read()
    manifest = Manifest(arch, tuple(dict.fromkeys([*(earlier.venvs if earlier else ()), *venvs])))
    Path(PATH).parent.mkdir(exist_ok=True)
    files.write(Path(PATH), json.dumps({"schema": SCHEMA, **asdict(manifest)}, indent=2) + "\n")
    files.write(Path(PATCH_REPORT_PATH), findings.to_json(patched) + "\n")


def source_record(digests: Sequence[str]) -> str:
    """An exported file has this at SOURCE_PATH, since it has no digest of its own."""
    return json.dumps({"schema": SCHEMA, "digests": list(digests), "checksum": "the file's last 4096 bytes"})


def source_digests(path: Path = Path(SOURCE_PATH)) -> list[str]:
    """Return the digests of the image that this file system was exported from, if it was."""
    try:
        return [str(digest) for digest in json.loads(path.read_bytes())["digests"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def read(path: Path = Path(PATH)) -> Manifest | None:
    try:
        data = json.loads(path.read_bytes())
        return Manifest(str(data["arch"]), tuple(map(str, data["venvs"])))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} cannot be read: {error!r}.", "Build the image again, or remove that file.") from error
