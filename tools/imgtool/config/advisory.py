"""The format of an advisory file. It is a stored format: add to it, and never change a key's meaning."""

import re
from typing import Annotated, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from imgprobe import arch
from imgprobe.errors import BadInput
from imgtool.config.schema import Name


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
