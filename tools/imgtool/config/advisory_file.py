"""Reads advisory files. They are a stored format: add to it, and never change a key's meaning."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from imgprobe import arch
from imgprobe.errors import BadInput
from imgprobe.suggestions import closest
from imgtool.config import config_file
from imgtool.config.schema import Name

BUILT_IN = Path(__file__).parents[1] / "check" / "advisories.toml"
_FORMAT = (
    "Each [[advisory]] has id, packages, severity, reason, remedy and source, and may have arch, python and unless."
)


def _package_pattern(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9*._-]+", text):
        raise ValueError(f"{text!r} is not a package's name, in which * may match anything")
    return canonicalize_name(text)


def _version_range(text: str) -> str:
    if text.strip() == "*":
        return ""
    try:
        return str(SpecifierSet(text))
    except InvalidSpecifier:
        raise ValueError(f'{text!r} is not a version range such as ">=2.9,<2.10", "==2.9.*" or "*"') from None


def _architectures(value: object) -> str:
    try:
        return str(arch.parse(" ".join(map(str, value)) if isinstance(value, list) else str(value)))
    except BadInput as error:
        raise ValueError(str(error).removesuffix(".")) from None


def _one_line(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return " ".join(text.split())


_Ranges = dict[Annotated[str, AfterValidator(_package_pattern)], Annotated[str, AfterValidator(_version_range)]]
_Text = Annotated[str, AfterValidator(_one_line)]


class Advisory(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    id: Name
    packages: _Ranges = Field(min_length=1)
    """The advisory applies to a venv that has all of these."""
    unless: _Ranges = {}
    """It does not apply to a venv that has any of these."""
    python: Annotated[str, AfterValidator(_version_range)] = ""
    """It applies only to these versions of Python."""
    arch: Annotated[str | None, BeforeValidator(_architectures)] = None
    severity: Literal["fail", "warn"]
    reason: _Text
    remedy: _Text
    source: _Text


_KEYS = list(Advisory.model_fields)


def load_advisories(folder: Path, names: Iterable[str]) -> tuple[Advisory, ...]:
    """Return imgtool's own, and those in the files that a project names."""
    paths = [BUILT_IN, *(folder / name for name in names)]
    advisories: list[Advisory] = []
    origins: dict[str, Path] = {}
    for path in dict.fromkeys(paths):
        for advisory in _read(path):
            if advisory.id in origins:
                cause = f"{path}: the id {advisory.id!r} is already used in {origins[advisory.id]}."
                raise BadInput(cause, "Give each advisory an id of its own.")
            origins[advisory.id] = path
            advisories.append(advisory)
    return tuple(advisories)


def _read(path: Path) -> Iterator[Advisory]:
    if not path.is_file():
        cause = f"`advisories` names {path}, which is not a file."
        raise BadInput(cause, "Give the path of a TOML file, relative to the project's folder.")
    data = dict(config_file.read_toml(path))
    entries = data.pop("advisory", [])
    if data:
        raise BadInput(f"{path}: `{next(iter(data))}` is not inside an [[advisory]] table.", _FORMAT)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadInput(f"{path}: `advisory` is not a list of tables.", "Begin each entry with the line [[advisory]].")
    for number, entry in enumerate(entries, 1):
        try:
            yield Advisory.model_validate(entry)
        except ValidationError as error:
            raise _explained(error, f"{path}, advisory {number}") from None


def _explained(error: ValidationError, where: str) -> BadInput:
    # A misspelt key also causes a missing one, so it is reported first.
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "extra_forbidden":
        close = closest(key.lower(), _KEYS)
        return BadInput(f"{where}: `{key}` is not a key.", f"Did you mean `{close}`?" if close else _FORMAT)
    if problem["type"] == "missing":
        return BadInput(f"{where}: `{key}` is missing.", _FORMAT)
    step = "Correct that value."
    if problem["loc"][0] in ("packages", "unless"):
        step = f'Write it like {problem["loc"][0]} = {{ torch = ">=2.9,<2.10", triton = "*" }}.'
    return BadInput(f"{where}: `{key}`: {problem['msg'].removeprefix('Value error, ')}.", step)
