"""The kinds of value that the config's keys take, each with its validation."""

import posixpath
import re
import shlex
from typing import Annotated
from urllib.parse import SplitResult, urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

# Docker's grammar of references: an optional registry, a path, an optional tag.
PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"(?:localhost|[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+|[A-Za-z0-9-]+(?=:)|\[[0-9a-fA-F:]+\])(?::[0-9]+)?/"
REFERENCE = rf"(?=.{{1,400}}$)(?:{_REGISTRY})?{PART}(?:/{PART})*(?::[A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}})?"
VARIABLE_USE = re.compile(r"\$\{?([A-Za-z_]\w*)")


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, defer_build=True, alias_generator=lambda name: name.replace("_", "-")
    )


def like(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {what}")
        return text

    return AfterValidator(check)


def integer_as_text(value: object) -> object:
    """A float is left to fail validation, because 3.10 has already become 3.1."""
    return str(value) if type(value) is int else value


def _below_the_root(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal == "/":
        raise ValueError(f"{path!r} is not an absolute path below /")
    return normal


def _split_words(value: object) -> object:
    if not isinstance(value, str):
        return value
    if re.search(r"[$&|;<>`\n]", value):
        raise ValueError('no shell reads it, so write a list such as ["bash", "-c", "..."]')
    return shlex.split(value)


def _split_folders(value: object) -> object:
    return value.split(":") if isinstance(value, str) else value


def _no_variable(folder: str) -> str:
    if used := VARIABLE_USE.search(folder):
        raise ValueError(f"${used[1]} would not be expanded. List only the new folders, which go before the old value")
    return folder


def _dotted_names(value: object) -> object:
    """TOML reads an unquoted com.example.team as tables within tables."""
    if not isinstance(value, dict):
        return value
    flat = {}
    pending = list(value.items())
    while pending:
        name, item = pending.pop(0)
        if isinstance(item, dict):
            pending += [(f"{name}.{key}", inner) for key, inner in item.items()]
        else:
            flat[name] = item
    return flat


Tag = Annotated[str, like(REFERENCE, "an image name such as team/train:v1")]
Base = Annotated[str, like(REFERENCE + "(?:@sha256:[0-9a-f]{64})?", "an image name such as debian:13-slim")]
Name = Annotated[str, like(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", "a name of letters, digits and . _ -")]
Variable = Annotated[str, like(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name")]
Value = Annotated[str, BeforeValidator(integer_as_text), like(r"[^\0\r]*", "free of carriage returns and NULs")]
Line = Annotated[str, like(r"[^\0\r\n]+", "one line of text")]
AptPackage = Annotated[str, like(r"[a-z0-9][a-zA-Z0-9+.:~=/-]*", "an apt package")]
ImagePath = Annotated[
    str,
    like(r"/[^\0\r\n:/][^\0\r\n:]*", "an absolute path with no colon or line break"),
    AfterValidator(_below_the_root),
]
PlainImagePath = Annotated[ImagePath, like(r"[A-Za-z0-9_./+-]+", "a path of letters, digits and / . _ + -")]
ProjectPath = Annotated[Line, like(r"[^/].*", "a path from the project's folder"), AfterValidator(posixpath.normpath)]
Words = Annotated[list[Value], BeforeValidator(_split_words, json_schema_input_type=str | list[str])]
Folders = Annotated[
    list[Annotated[str, like(r"[^\0\r\n:]+", "one folder"), AfterValidator(_no_variable)]],
    BeforeValidator(_split_folders, json_schema_input_type=str | list[str]),
]
_LabelName = Annotated[
    str, like(r"(?!imgtool\.)[A-Za-z0-9][A-Za-z0-9._/-]*", "a label's name such as com.example.team, outside imgtool.*")
]
Labels = Annotated[dict[_LabelName, Value], BeforeValidator(_dotted_names)]


def split_address(address: str) -> SplitResult:
    """Raises ValueError if it is malformed. A path, such as that of a folder of wheels, is an address too."""
    try:
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and (not parts.hostname or parts.port == 0):
            raise ValueError
    except ValueError:
        raise ValueError(
            "it is not an address such as https://HOST:PORT/simple, with any / ? # [ ] in its login percent-encoded"
        ) from None
    return parts
