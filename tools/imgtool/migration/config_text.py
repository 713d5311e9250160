"""Lays a config out as a person would write it."""

from collections.abc import Mapping
from typing import Any

import tomlkit

_FIRST = ("stack", "arch", "platforms", "base", "build-base", "python", "source", "user", "entrypoint", "cmd")
_WIDTH = 116


def dumps(keys: Mapping[str, Any], below_the_top: str) -> str:
    order = [*(key for key in _FIRST if key in keys), *(key for key in keys if key not in _FIRST)]
    text = pairs({key: keys[key] for key in order if not isinstance(keys[key], dict)}) + below_the_top
    for key in order:
        if isinstance(keys[key], dict) and keys[key] and key != "venvs":
            text += f"\n[{key}]\n{pairs(keys[key])}"
    for number, (name, table) in enumerate(keys.get("venvs", {}).items()):
        remark = "" if number else "# The first venv is on PATH.\n"
        text += f"\n{remark}[venvs.{tomlkit.key(name).as_string()}]\n{pairs(table)}"
    return text


def pairs(table: Mapping[str, Any]) -> str:
    text = ""
    for key, value in table.items():
        line = f"{tomlkit.key(key).as_string()} = {_inline(value)}"
        if len(line) > _WIDTH and isinstance(value, list):
            rows = [""]
            for item in map(_inline, value):
                if rows[-1] and (len(rows[-1]) + len(item) > _WIDTH or " " in item):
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
