"""The types of the keys that imgtool reads from uv's files. Other keys are left for uv to judge."""

import re
from typing import Annotated, Any, Self

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from imgtool.config import field_types


def _address(text: str) -> str:
    field_types.split_address(text)
    return text


def _as_table(key: str) -> BeforeValidator:
    """Where uv takes a string or a table, the string is short for a table with this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else _text_or_table(value))


def _text_or_table(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError("it should be a string or a table")
    return value


def _python_range(text: str) -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except ValueError:
        raise ValueError(f'{text!r} is not a range of versions such as ">=3.12"') from None


def _marker(text: str) -> Marker:
    try:
        return Marker(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an environment marker") from None


_Address = Annotated[str, AfterValidator(_address)]
_PythonRange = Annotated[str, AfterValidator(_python_range)]
_TextOrTable = Annotated[object, AfterValidator(_text_or_table)]
_AsList = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class _Shape(BaseModel):
    # The validators are built on first use, since most commands read only some of these files.
    model_config = ConfigDict(strict=True, defer_build=True, alias_generator=lambda name: name.replace("_", "-"))


class _Index(_Shape):
    url: _Address
    name: str = ""
    default: bool = False


class _Named(_Shape):
    name: str


class _Source(_Shape):
    git: _Address = ""
    url: _Address = ""
    path: str = ""


class _Workspace(_Shape):
    members: list[str] = []
    exclude: list[str] = []


class _BuildRequirement(_Shape):
    requirement: str


class _Override(_Shape):
    dependencies: list[str] = []


class UvSettings(_Shape):
    index: list[_Index] = []
    index_url: _Address = ""
    extra_index_url: list[_Address] = []
    find_links: list[str] = []
    required_version: str = ""
    sources: dict[str, Annotated[list[_Source], _AsList]] = {}
    workspace: _Workspace | None = None
    default_groups: Annotated[list[str], _AsList] = []
    dev_dependencies: list[str] = []
    override_dependencies: list[Annotated[_Override, _as_table("requirement")]] = []
    exclude_dependencies: list[Annotated[_Override, _as_table("requirement")]] = []
    constraint_dependencies: list[_TextOrTable] = []
    dependency_metadata: list[_Named] = []
    conflicts: list[list[dict[str, str]]] = []
    no_build_isolation_package: list[str] = []
    extra_build_dependencies: dict[str, list[Annotated[_BuildRequirement, _as_table("requirement")]]] = {}
    extra_build_variables: dict[str, dict[str, str]] = {}
    config_settings: dict[str, Annotated[list[str], _AsList]] = {}
    config_settings_package: dict[str, dict[str, Annotated[list[str], _AsList]]] = {}


class _Project(_Shape):
    name: str = ""
    version: str = ""
    requires_python: _PythonRange = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}
    dynamic: list[str] = []


class _BuildSystem(_Shape):
    requires: list[str] = []
    build_backend: str = ""


class _Tools(_Shape):
    uv: UvSettings | None = None
    hatch: dict[str, Any] = {}
    setuptools: dict[str, Any] = {}
    poetry: dict[str, Any] = {}


class _GroupInclusion(_Shape):
    include_group: str = ""


class Pyproject(_Shape):
    project: _Project | None = None
    build_system: _BuildSystem | None = None
    dependency_groups: dict[str, list[Annotated[_GroupInclusion, _as_table("requirement")]]] = {}
    tool: _Tools | None = None


class _LockedSource(_Shape):
    registry: _Address = ""
    git: _Address = ""
    url: _Address = ""
    path: str = ""
    directory: str = ""
    editable: str = ""
    virtual: str = ""
    subdirectory: str = ""


class _LockedFile(_Shape):
    url: str = ""
    path: str = ""
    hash: str = ""
    size: int = 0


class _LockedRequirement(_Shape):
    name: str
    specifier: str = ""
    marker: str = ""


class _LockedMetadata(_Shape):
    requires_dist: list[_LockedRequirement] = []
    requires_dev: dict[str, list[_LockedRequirement]] = {}


class _LockedPackage(_Shape):
    name: str
    version: Annotated[str, AfterValidator(Version)] = ""
    source: _LockedSource
    sdist: _LockedFile | None = None
    wheels: list[_LockedFile] = []
    dev_dependencies: dict[str, list[_Named]] = {}
    metadata: _LockedMetadata | None = None

    @model_validator(mode="after")
    def _released_with_a_version(self) -> Self:
        if self.source.registry and not self.version:
            raise ValueError("a package from an index needs a `version`")
        return self


class _LockedOverride(_Shape):
    name: str = ""
    dependencies: list[Annotated[_Named, _as_table("name")]] = []


class _LockedManifest(_Shape):
    members: list[str] = []
    overrides: list[_LockedOverride] = []
    excludes: list[Annotated[_LockedOverride, _as_table("name")]] = []
    dependency_groups: dict[str, list[_Named]] = {}


class UvLock(_Shape):
    requires_python: _PythonRange = ""
    supported_markers: list[Annotated[str, AfterValidator(_marker)]] = []
    conflicts: list[list[dict[str, str]]] = []
    options: dict[str, Any] = {}
    manifest: _LockedManifest | None = None
    package: list[_LockedPackage] = []


BY_FILE_NAME: dict[str, type[BaseModel]] = {"pyproject.toml": Pyproject, "uv.toml": UvSettings, "uv.lock": UvLock}
LOCK_NAME = re.compile(r"uv\.lock|pylock(\.[^.]+)?\.toml")
