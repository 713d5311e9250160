"""Finds and reads a project's config, and turns what is wrong with it into a file, a key and a suggestion."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from imgprobe.errors import BadInput
from imgprobe.suggestions import closest
from imgtool.config.schema import Config

NAME = "imgtool.toml"
_FLAGS = {"ptxas": "--ptxas-mode", "platforms": "--platform"}
# What people call a key when they do not know its name.
_ALIASES = {"targets": "arch", "archs": "arch", "architectures": "arch", "gpus": "arch", "environment": "env"}


def read_text(path: Path) -> str:
    """Read a file as any editor may have saved it: with a byte order mark, in UTF-16, or with any line ending."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError as error:
        raise BadInput(f"{path} is not UTF-8 text: {error}.", "Save it as UTF-8.") from error
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", "Check the path and its permissions.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's contents, or an empty table if there is no such file."""
    try:
        return tomllib.loads(read_text(path)) if path.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.", "Fix that line. Strings need straight quotes.") from error


def find(folder: Path) -> tuple[Config, str | None]:
    """Return the config, and the file that it was found in."""
    if (folder / NAME).exists():
        data, where, prefix = read_toml(folder / NAME), folder / NAME, ""
    else:
        where, prefix = folder / "pyproject.toml", "tool.imgtool."
        data = read_toml(where).get("tool", {}).get("imgtool")
        if data is None:
            return Config(), None
    try:
        return Config.model_validate(data), str(where)
    except ValidationError as error:
        # An unknown key often explains the other errors.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explained(problem, f"{where}: `{prefix}{_key(problem)}`" if problem["loc"] else f"{where}") from None


def with_flags(config: Config, flags: Mapping[str, object]) -> Config:
    """Apply `flags`, which maps config keys to values. None means that no flag or environment variable set one."""
    try:
        return config.overridden({key: value for key, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(
            f"{flag_of(str(problem['loc'][0]))}: {_message(problem)}.",
            "Run the command with --help to see the values that it takes.",
        ) from None


def flag_of(key: str) -> str:
    return _FLAGS.get(key, f"--{key}")


def _key(problem: ErrorDetails) -> str:
    # pydantic also lists which member of a union it tried.
    parts = [part for part in problem["loc"] if isinstance(part, int) or "[" not in part]
    parts = parts[:-1] if parts[:1] == ["matrix"] and parts[-1] == "str" else parts
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")


def _message(problem: ErrorDetails) -> str:
    text = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return text.replace("a valid dictionary", "a table").replace("a valid ", "a ").partition(" or instance of")[0]


def _explained(problem: ErrorDetails, where: str) -> BadInput:
    if problem["type"] == "missing":
        return BadInput(f"{where} is missing.", "Add that key. `imgtool schema` describes every key.")
    if problem["type"] != "extra_forbidden":
        quotes = problem["type"] == "string_type" and not isinstance(problem["input"], list | dict)
        step = "Put the value in quotes." if quotes else "Fix that value. `imgtool schema` describes every key."
        return BadInput(f"{where}: {_message(problem)}.", step)
    *table, key = problem["loc"]
    known, name = _keys_of(table), str(key).lower().replace("_", "-")
    close = _ALIASES[name] if _ALIASES.get(name) in known else closest(name, known)
    if table and name in _keys_of([]) and name.removesuffix("s") not in known:
        return BadInput(f"{where} is not a key here.", f"Move `{name}` above the first [table].")
    return BadInput(f"{where} is not a key.", f"Did you mean `{close}`?" if close else f"Use {', '.join(known)}.")


def _keys_of(table: list[str | int]) -> list[str]:
    schema = node = Config.model_json_schema()
    for part in table:
        node = node.get("properties", {}).get(part) or node.get("items") or node["additionalProperties"]
        if "patternProperties" in node:
            node = {"additionalProperties": next(iter(node["patternProperties"].values()))}
        node = node.get("anyOf", [node])[0]
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    return list(node["properties"])
