"""A project's own commands, in the form in which its image stores them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from imgprobe.errors import BadInput
from imgprobe.manifest import COMMANDS_PATH


@dataclass(frozen=True)
class StoredCommand:
    name: str
    run: tuple[str, ...]
    gpu: bool
    env: dict[str, str]
    steps: int | None = None
    """On a simulated GPU it is ended, with a pass, after this many optimizer steps."""
    world_size: int | None = None
    """It is simulated as a job of this many ranks."""


def parse(text: str, source: str = "The list of commands") -> list[StoredCommand]:
    try:
        found = [
            StoredCommand(
                name,
                tuple(each["run"]),
                bool(each.get("gpu")),
                dict(each.get("env") or {}),
                each.get("steps"),
                each.get("world_size"),
            )
            for name, each in json.loads(text)["commands"].items()
        ]
        for command in found:
            if not command.run or not all(isinstance(word, str) for word in (*command.run, *command.env.values())):
                raise ValueError(f"{command.name} needs a list of strings as `run`, and strings in `env`")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{source} cannot be read: {error!r}.", "Build the image again with this imgtool.") from error
    return found


def stored(path: Path = Path(COMMANDS_PATH)) -> list[StoredCommand]:
    try:
        return parse(path.read_text(encoding="utf-8", errors="replace"), str(path))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", "Make it readable by all.") from error


def to_json(commands: tuple[StoredCommand, ...]) -> str:
    tables = {each.name: {key: value for key, value in asdict(each).items() if key != "name"} for each in commands}
    return json.dumps({"schema": 1, "commands": tables})
