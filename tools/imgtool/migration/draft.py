"""A config in the making, with the lines of the Dockerfile that it does not express yet, and its text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tomlkit
from pydantic import ValidationError

from imgprobe import masking
from imgtool.config.schema import Config
from imgtool.migration.dockerfile import WITHHELD, Line

REQUIREMENTS_FILE = "requirements-image.txt"

_WIDTH = 70
_FIRST = ("stack", "arch", "platforms", "base", "build-base", "python", "source", "user", "entrypoint", "cmd")
_LINE_WIDTH = 116


@dataclass(frozen=True, order=True)
class Leftover:
    number: int
    text: str
    advice: str

    def __str__(self) -> str:
        return f"line {self.number}, `{self.text}`: {self.advice}"


@dataclass
class Draft:
    keys: dict[str, Any] = field(default_factory=dict)
    leftovers: list[Leftover] = field(default_factory=list)
    requirements: dict[str, str] = field(default_factory=dict)
    """These are the lines of `REQUIREMENTS_FILE`, each under its package's name. An option is under its own text."""

    def put(self, line: Line, path: tuple[str, ...], value: object) -> None:
        """Set a key, or list the line if the value has a secret or the config would refuse it."""
        if _has_secret(path[-1], value):
            key = ".".join(path)
            self.leave(line, f"`{key}` is the key, but the value has a secret or a --build-arg in it. See `secrets`.")
            return
        alone = value
        for key in reversed(path):
            alone = {key: alone}
        try:
            Config.model_validate(alone)
        except ValidationError:
            self.leave(line, f"`{'.'.join(path)}` is the key, but it does not take this value as it is.")
            return
        table = self.keys
        for key in path[:-1]:
            table = table.setdefault(key, {})
        table[path[-1]] = value

    def add(self, line: Line, path: tuple[str, ...], value: object) -> None:
        """Append to a list, unless it has the value already."""
        table = self.keys
        for key in path[:-1]:
            table = table.get(key, {})
        if value not in (earlier := table.get(path[-1], [])):
            self.put(line, path, [*earlier, value])

    def leave(self, line: Line, advice: str, text: str | None = None) -> None:
        shown = " ".join((text or line.instruction.original).split())
        shown = masking.mask(shown, {})
        shown = "".join(each if each.isprintable() else "?" for each in shown)
        if len(shown) > _WIDTH:
            shown = f"{shown[: _WIDTH - 3]}..."
        leftover = Leftover(
            line.instruction.start_line, shown, masking.mask(advice.replace(WITHHELD, masking.MASK), {})
        )
        if leftover not in self.leftovers:
            self.leftovers.append(leftover)


def _has_secret(name: str, value: object) -> bool:
    if isinstance(value, dict):
        return any(_has_secret(key, each) for key, each in value.items())
    if isinstance(value, list):
        words = [each for each in value if isinstance(each, str)]
        return any(_has_secret("", each) for each in (*value, " ".join(words)))
    return isinstance(value, str) and (WITHHELD in value or masking.is_secret(name, value))


def config_text(keys: Mapping[str, Any], below_the_top: str) -> str:
    order = [*(key for key in _FIRST if key in keys), *(key for key in keys if key not in _FIRST)]
    text = toml_pairs({key: keys[key] for key in order if not isinstance(keys[key], dict)}) + below_the_top
    for key in order:
        if isinstance(keys[key], dict) and keys[key] and key != "venvs":
            text += f"\n[{key}]\n{toml_pairs(keys[key])}"
    for number, (name, table) in enumerate(keys.get("venvs", {}).items()):
        remark = "" if number else "# The first venv is on PATH.\n"
        text += f"\n{remark}[venvs.{tomlkit.key(name).as_string()}]\n{toml_pairs(table)}"
    return text


def toml_pairs(table: Mapping[str, Any]) -> str:
    text = ""
    for key, value in table.items():
        line = f"{tomlkit.key(key).as_string()} = {_inline(value)}"
        if len(line) > _LINE_WIDTH and isinstance(value, list):
            rows = [""]
            for item in map(_inline, value):
                if rows[-1] and (len(rows[-1]) + len(item) > _LINE_WIDTH or " " in item):
                    rows.append("")
                rows[-1] += f" {item},"
            line = f"{tomlkit.key(key).as_string()} = [\n" + "".join(f" {row}\n" for row in rows) + "]"
        text += f"{line}\n"
    return text


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{tomlkit.key(k).as_string()} = {_inline(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return str(tomlkit.item(value).as_string())
