"""A config in the making, with the lines of the Dockerfile that it does not express yet."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from imgprobe import masking
from imgtool.config.schema import Config
from imgtool.migration.dockerfile import Line

SECRET_NAME = re.compile(r"(^|_)(TOKEN|PASSWORD|PASSWD|SECRET|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)", re.I)
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_WIDTH = 70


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

    def put(self, line: Line, path: tuple[str, ...], value: object) -> None:
        """Set a key, or list the line if the config would refuse the value."""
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
        shown = _LOGIN.sub("****@", masking.mask(shown, line.variables))
        shown = re.sub(r"(?<=Bearer )\S+", "****", shown)
        shown = re.sub(r"([\w-]+)=(\"[^\"]*\"|'[^']*'|\S+)", _without_secret, shown)
        shown = "".join(each if each.isprintable() else "?" for each in shown)
        if len(shown) > _WIDTH:
            shown = f"{shown[: _WIDTH - 3]}..."
        if (leftover := Leftover(line.instruction.start_line, shown, advice)) not in self.leftovers:
            self.leftovers.append(leftover)


def has_secret(text: str) -> bool:
    names = re.findall(r"([\w-]+)(?:=|: )", text)
    return bool(_LOGIN.search(text) or "Bearer " in text or any(SECRET_NAME.search(n.replace("-", "_")) for n in names))


def _without_secret(match: re.Match[str]) -> str:
    return f"{match[1]}=****" if SECRET_NAME.search(match[1].replace("-", "_")) else match[0]
