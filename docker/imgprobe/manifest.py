"""What an image built by imgtool records about itself, for the probes that run inside it with no engine to ask."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from imgprobe.errors import BadInput

SCHEMA = 1
PATH = "/etc/imgtool/manifest.json"
PATCH_REPORT_PATH = "/etc/imgtool/patch.json"


@dataclass(frozen=True)
class Manifest:
    arch: str
    venvs: tuple[str, ...]

    def to_json(self) -> str:
        return json.dumps({"schema": SCHEMA, **asdict(self)}, indent=2) + "\n"


def read(path: Path = Path(PATH)) -> Manifest | None:
    try:
        data = json.loads(path.read_bytes())
        return Manifest(str(data["arch"]), tuple(map(str, data["venvs"])))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} cannot be read: {error!r}.", "Build the image again, or remove that file.") from error
