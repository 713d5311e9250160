"""Reads a project's config and TOML files, and turns what is wrong with one into a file, a key and a suggestion."""

import functools
import json
import math
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from imgprobe.errors import BadInput
from imgprobe.suggestions import closest
from imgtool.config import file_shapes, limits
from imgtool.config.schema import Config, Matrix

NAME = "imgtool.toml"
_FOUND_BY_NAME = (NAME, "pyproject.toml", "requirements.txt", "pylock.toml", "uv.lock", "uv.toml")
_FLAGS = {"ptxas": "--ptxas-mode", "platforms": "--platform"}
# What people call a key when they do not know its name.
_ALIASES = {"targets": "arch", "archs": "arch", "architectures": "arch", "gpus": "arch", "environment": "env"}


def decode(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def read_text(path: Path, errors: str = "strict") -> str:
    """Read a file as any editor may have saved it: with a byte order mark, in UTF-16, or with any line ending."""
    if path.is_symlink() and not path.exists():
        cause = f"{path} is a link to {os.readlink(path)}, which does not exist."
        raise BadInput(cause, "Restore that file, or remove the link.")
    try:
        limits.require(limits.TEXT_MEGABYTES, math.ceil(path.stat().st_size / 1e6), str(path))
        text = decode(path.read_bytes(), errors)
    except UnicodeError as error:
        raise BadInput(f"{path} is not UTF-8 text: {error}.", "Save it as UTF-8.") from error
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", "Check the path and its permissions.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, kind: str | None = None) -> Mapping[str, Any]:
    """Return the file's contents, or an empty table if there is no such file.

    In a pyproject.toml, uv.toml or uv.lock, the keys that `file_shapes` lists are sure to have their types.
    `kind` is one of those names, for such a file that is named otherwise.
    """
    return _parsed(path, read_text(path), kind or path.name) if os.path.lexists(path) else {}


@functools.cache
def _parsed(path: Path, text: str, kind: str) -> Mapping[str, Any]:
    """Each cell of a matrix, and each package of a workspace, leads to the same files."""
    if file_shapes.LOCK_NAME.fullmatch(path.name):
        # Parsing is the slow part, so the packages are counted first.
        limits.require(limits.PACKAGES, len(re.findall(r"\[\[packages?\]\]", text)), str(path))
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.", _toml_advice(text, error)) from error
    except RecursionError:
        raise _too_deep(path) from None
    if _depth(data) > limits.TOML_DEPTH:
        raise _too_deep(path)
    if shape := file_shapes.BY_FILE_NAME.get(kind):
        try:
            shape.model_validate(data)
        except ValidationError as error:
            raise _misshapen(error.errors()[0], path) from None
    return data


def _toml_advice(text: str, error: ValueError) -> str:
    place = re.search(r"line (\d+), column (\d+)", str(error))
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if character == "`":
        return "Remove the ``` lines that were copied with it."
    if not character.isascii():
        return f"Replace the {unicodedata.name(character, 'character').lower()} there. Strings need straight quotes."
    return "Fix that line. Strings need straight quotes."


def _depth(data: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = [data]
    while level:
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
        depth += 1
    return depth


def _too_deep(path: Path) -> BadInput:
    cause = f"{path} has tables or lists nested more than {limits.TOML_DEPTH} deep."
    return BadInput(cause, "Check that it is the right file, and flatten that value.")


def _misshapen(problem: ErrorDetails, path: Path) -> BadInput:
    key = _key(problem)
    if problem["type"] == "missing":
        return BadInput(f"{path}: `{key}` is missing.", "Add that key.")
    step = "Fix that value."
    if problem["type"] == "list_type" and key in ("index", "tool.uv.index"):
        step = f'Begin each index with [[{key}]], in double brackets, and put url = "ADDRESS" below it.'
    elif problem["type"] in ("dict_type", "model_type") and isinstance(problem["input"], list):
        step = f"Write it as [{key}], in single brackets."
    elif problem["type"] == "string_type" and not isinstance(problem["input"], list | dict):
        step = "Write it as text, in quotes."
    return BadInput(f"{path}: `{key}`: {_message(problem)}.", step)


def find(folder: Path) -> tuple[Config, str | None]:
    """Return the config, and the file that it was found in."""
    _refuse_near_misses(folder)
    if os.path.lexists(folder / NAME):
        data, where, prefix = read_toml(folder / NAME), folder / NAME, ""
    else:
        where, prefix = folder / "pyproject.toml", "tool.imgtool."
        data = read_toml(where).get("tool", {}).get("imgtool")
        if data is None:
            return Config(), None
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        # An unknown key often explains the other errors.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explained(problem, f"{where}: `{prefix}{_key(problem)}`" if problem["loc"] else f"{where}") from None
    limits.require(limits.VENVS, len(config.venvs), str(where))
    if config.matrix:
        limits.require(limits.CELLS, _cells_before_exclusions(config.matrix), str(where))
    return config, str(where)


def _refuse_near_misses(folder: Path) -> None:
    """A file that Windows or an editor has renamed would be passed over, and something else built in its place."""
    for path in sorted(folder.glob("*.[tTlL]*")):
        for meant in (path.name.lower(), path.name.lower().removesuffix(".txt")):
            if meant in _FOUND_BY_NAME and not os.path.lexists(folder / meant):
                raise BadInput(f"{path} is not read, because of its name.", f"Rename it to {meant}.")


def _cells_before_exclusions(matrix: Matrix) -> int:
    axes = [values for key, values in matrix if values and key not in ("tag", "exclude", "include")]
    return (math.prod(map(len, axes)) if axes else 0) + len(matrix.include)


def with_flags(config: Config, flags: Mapping[str, object]) -> Config:
    """Apply `flags`, which maps config keys to values. None means that no flag or environment variable set one."""
    try:
        return config.overridden({key: value for key, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{flag_of(str(problem['loc'][0]))}: {_message(problem)}."
        raise BadInput(cause, "Run the command with --help to see the values that it takes.") from None


def flag_of(key: str) -> str:
    return _FLAGS.get(key, f"--{key}")


def _key(problem: ErrorDetails) -> str:
    # pydantic also lists which member of a union it tried.
    parts = [part for part in problem["loc"] if isinstance(part, int) or "[" not in part]
    parts = parts[:-1] if parts[:1] == ["matrix"] and parts[-1] == "str" else parts
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")


def _message(problem: ErrorDetails) -> str:
    text = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return (
        text.replace("a valid dictionary", "a table")
        .replace("a valid integer", "an integer")
        .replace("a valid ", "a ")
        .partition(" or instance of")[0]
    )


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
