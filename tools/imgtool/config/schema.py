"""The config file's keys. They are a stored format: add to them, and never change one's meaning."""

# pydantic copies mutable defaults.
# ruff: noqa: RUF012

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from imgprobe import arch, waivers
from imgprobe.assembler.selection import Mode
from imgprobe.errors import BadInput
from imgprobe.simulation import world
from imgtool.config import platforms
from imgtool.config.field_types import (
    PART,
    AptPackage,
    Folders,
    ImagePath,
    Labels,
    Line,
    PlainImagePath,
    ProjectPath,
    Table,
    Tag,
    Value,
    Variable,
    Words,
    integer_as_text,
    like,
)
from imgtool.config.field_types import REFERENCE as REFERENCE
from imgtool.config.field_types import Base as Base
from imgtool.config.field_types import Name as Name
from imgtool.config.platforms import Platform

_PYTHON = r"3\.1[0-9](\.[0-9]{1,2})?"


class StepTable(Table):
    run: Annotated[Value, like(r"(?s).*\S.*", "a command")] | None = Field(
        default=None, description="A command for bash, or the path of a script in the project."
    )
    script: ProjectPath | None = Field(default=None, description="The path of a script in the project.")
    files: list[ProjectPath] = Field(default=[], description="The project's files, folders or patterns that it reads.")
    env: dict[Variable, Value] = Field(default={}, description="Environment variables for this step alone.")

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if (self.run is None) == (self.script is None):
            raise ValueError("it needs either `run` or `script`")
        return self


class BuildStepTable(StepTable):
    keep: list[PlainImagePath] = Field(default=[], description="Files or folders that it makes, to copy to the image.")


def _as_table(value: object) -> object:
    return {"run": value} if isinstance(value, str) else value


_StepTable = Annotated[StepTable, BeforeValidator(_as_table, json_schema_input_type=StepTable | str)]
_BuildStepTable = Annotated[BuildStepTable, BeforeValidator(_as_table, json_schema_input_type=BuildStepTable | str)]


class Steps(Table):
    system: list[_StepTable] = Field(default=[], description="These run before any compile, below every package layer.")
    build: list[_BuildStepTable] = Field(default=[], description="These run after `system`, only where compiles do.")
    final: list[_StepTable] = Field(default=[], description="These run last, in the project's folder.")


def _canonical(parse: Callable[[Any], object]) -> Callable[[Any], object]:
    def check(value: Any) -> object:
        try:
            return parse(value)
        except BadInput as error:
            raise ValueError(str(error).removesuffix(".")) from None

    return check


def _as_text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _arch(value: object) -> str:
    return str(arch.parse(_as_text(value)))


def _platforms(value: object) -> list[str]:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return [platform.docker for platform in platforms.parse(text)]


class VenvConfig(Table):
    path: ImagePath | None = Field(
        default=None, description="Default: /opt/venv for the first, /opt/venvs/NAME for the rest."
    )
    extras: list[Name] = []
    groups: list[Name] | None = Field(default=None, description="Dependency groups. Default: uv's default groups.")
    package: Name | None = Field(default=None, description="A workspace member to install instead of the root project.")
    system_site_packages: bool | None = Field(
        default=None, description="Default: only if the venv has no torch or Triton."
    )
    requirements: list[Line] | None = Field(
        default=None, description='Requirements files, or one pylock.toml, in place of uv.lock. "." is the project.'
    )
    all_packages: bool = Field(default=False, description="Install every member of the workspace.")
    all_extras: bool = False
    all_groups: bool = False
    exclude_extras: list[Name] = Field(default=[], description="Extras to leave out of all-extras.")
    exclude_groups: list[Name] = Field(default=[], description="Groups to leave out of all-groups or the defaults.")
    exclude_packages: list[Name] = Field(default=[], description="Packages to leave out. Their dependencies stay.")

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.all_packages and self.package:
            raise ValueError("it has both `package` and `all-packages`, so remove one")
        if self.all_extras and self.extras:
            raise ValueError("it has both `extras` and `all-extras`, so remove one")
        if self.exclude_extras and not self.all_extras:
            raise ValueError("`exclude-extras` needs `all-extras = true`")
        return self

    @property
    def uv_flags(self) -> tuple[str, ...]:
        """Return the flags with which `uv export` selects this venv's packages."""
        flags = [f"--package={self.package}"] if self.package else []
        switches = {"packages": self.all_packages, "extras": self.all_extras, "groups": self.all_groups}
        flags += [f"--all-{name}" for name, wanted in switches.items() if wanted]
        flags += [f"--extra={extra}" for extra in sorted(self.extras)]
        if self.groups is not None and not self.all_groups:
            flags += ["--no-default-groups", *(f"--group={group}" for group in sorted(self.groups))]
        flags += [f"--no-extra={extra}" for extra in sorted(self.exclude_extras)]
        flags += [f"--no-group={group}" for group in sorted(self.exclude_groups)]
        flags += [f"--no-emit-package={package}" for package in sorted(self.exclude_packages)]
        return tuple(flags)


class ArchVariable(Table):
    each: Line = Field(description="One target's text, in which {arch} is 10.3, {number} 103 and {family} 100.")
    join: Value = Field(default=";", description="What stands between the targets.")


class PackageConfig(Table):
    env: dict[Variable, Value] = {}
    arch_variables: dict[Variable, ArchVariable] = {}
    requires: list[Line] = Field(default=[], description="Build requirements beyond those that the package declares.")
    threads: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="The threads of each nvcc, for sizing jobs."
    )
    compiles: bool | None = Field(
        default=None, description="For a local folder. Default: whether it holds compiled sources."
    )
    files: list[ProjectPath] = Field(default=[], description="The project's files that its build reads.")
    patches: list[ProjectPath] = Field(default=[], description="Patches to apply to its source, with patch -p1.")


class Secret(Table):
    env: Variable | None = None
    file: Line | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("it needs either `env` or `file`")
        return self


def _words(value: object) -> object:
    return ["/bin/sh", "-ec", value] if isinstance(value, str) and value.strip() else value


class Command(Table):
    run: Annotated[
        list[Value], Field(min_length=1), BeforeValidator(_words, json_schema_input_type=str | list[str])
    ] = Field(description="A program and its arguments, or a shell script. It passes if it exits with 0.")
    gpu: bool = Field(default=False, description="It needs a target GPU, and is simulated where there is none.")
    env: dict[Variable, Value] = {}
    steps: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="On a simulated GPU, it is ended with a pass after this many optimizer steps."
    )
    world_size: Annotated[int, Field(ge=1, le=world.MOST_RANKS)] | None = Field(
        default=None, description="It is simulated as a job of this many ranks, of which only a few run."
    )

    @model_validator(mode="after")
    def _steps_are_simulated(self) -> Self:
        if (self.steps or self.world_size) and not self.gpu:
            raise ValueError(f"`{'steps' if self.steps else 'world-size'}` needs `gpu = true`")
        return self


class Run(Table):
    env: dict[Variable, Value] = Field(default={}, description="Environment variables, as for --env.")
    mounts: list[Line] = Field(default=[], description="As for --volume. A relative path is from the project's folder.")
    ports: list[Annotated[Line, BeforeValidator(integer_as_text, json_schema_input_type=str | int)]] = Field(
        default=[], description="As for --publish."
    )


class Compiler(Table):
    package: Name = Field(description="It is tried in each venv that has this package.")
    code: Annotated[str, like(r"(?s).*\S.*", "Python code")] = Field(
        description="Python that builds one small kernel for the GPU that it sees, and raises if that fails."
    )
    remedy: Line | None = Field(default=None, description="What the report advises if it fails.")


class Imports(Table):
    also: list[Annotated[str, like(r"[^\W\d]\w*(\.\w+)*", "a module's name, such as vllm.engine")]] = Field(
        default=[], description="Further modules that must import."
    )
    skip: list[Annotated[str, like(r"[\w.*-]+", "the name of a module or a package")]] = Field(
        default=[], description="Modules or packages not to import. * matches anything."
    )


class Waiver(Table):
    id: Line = Field(description="A finding's id, such as check.nvrtc.")
    reason: Annotated[str, like(r"(?s).*\S.*", "a reason")]
    arch: Annotated[str | None, BeforeValidator(_canonical(_arch), json_schema_input_type=str | list[str])] = None
    subject: Line | None = Field(default=None, description="The venv, file or package. * matches anything.")

    @property
    def rule(self) -> waivers.WaiverRule:
        return waivers.WaiverRule(self.id, self.reason, self.arch, self.subject)


_AxisValue = str | int | float | list[str | int | float]
_Axis = Annotated[list[_AxisValue] | dict[str, _AxisValue], Field(min_length=1)]


class Selection(Table):
    """A value for some of the axes, or the name that an axis gives to one."""

    stack: _AxisValue | None = None
    base: _AxisValue | None = None
    python: _AxisValue | None = None
    ptxas: _AxisValue | None = None
    arch: _AxisValue | None = None
    platform: _AxisValue | None = None
    venvs: _AxisValue | None = None


class Inclusion(Selection):
    name: Line | None = None
    tag: Line | None = None


class Matrix(Table):
    """Each axis is a list of values, or a table of them by the names that they give to cells."""

    stack: _Axis | None = None
    base: _Axis | None = None
    python: _Axis | None = None
    ptxas: _Axis | None = None
    arch: _Axis | None = None
    platform: _Axis | None = None
    venvs: _Axis | None = Field(default=None, description="Each value lists the [venvs] that a cell has.")
    tag: Line | None = Field(default=None, description="A pattern, which may hold {name}, {project} and any {axis}.")
    exclude: list[Selection] = []
    include: list[Inclusion] = []


class Config(Table):
    """imgtool.toml, or [tool.imgtool] in pyproject.toml."""

    name: Annotated[str, like(PART, "a lower-case name")] | None = Field(
        default=None, description="Default: the project's."
    )
    stack: str | None = Field(default=None, description="A built-in stack to build instead of the project's uv.lock.")
    arch: Annotated[
        str | None, BeforeValidator(_canonical(_arch), json_schema_input_type=str | float | list[str | float])
    ] = Field(default=None, description="The target GPUs.")
    platforms: Annotated[
        list[str] | None, BeforeValidator(_canonical(_platforms), json_schema_input_type=str | list[str])
    ] = Field(
        default=None,
        description="linux/amd64, linux/arm64 or both. Default: the GPUs', or this machine's.",
    )
    base: Base = Field(default="debian:13-slim", description="An image that has apt.")
    build_base: Base | None = Field(default=None, description="The image that compiles run on. Default: `base`.")
    tag: Tag | None = None
    python: Annotated[str, like(_PYTHON, "a Python of 3.10 or later, written like '3.12'")] | None = None
    toolkit: Literal["auto", "wheels", "base"] = Field(default="auto", description="Where /usr/local/cuda comes from.")
    ptxas: Mode = Field(default="auto", description="How Triton's ptxas is chosen.")
    compression: Literal["zstd", "gzip"] = "zstd"
    apt: list[AptPackage] = []
    rdma: bool | None = Field(
        default=None, description="Add libibverbs, its providers and librdmacm. Default: if a venv has NCCL."
    )
    build_apt: list[AptPackage] = Field(default=[], description="apt packages that only compiles have.")
    build_group: Name | None = Field(default=None, description="A dependency group that is added to every compile.")
    env: dict[Variable, Value] = Field(default={}, description="Variables of the image. Values are never expanded.")
    env_prepend: dict[Variable, Folders] = Field(default={}, description="Folders to put first in search paths.")
    labels: Labels = {}
    entrypoint: Words | None = None
    cmd: Words | None = Field(default=None, description="Default: bash, or nothing if there is an entrypoint.")
    build_env: dict[Variable, Value] = Field(default={}, description="Variables of every source build.")
    user: (
        Annotated[str, BeforeValidator(integer_as_text), like(r"\w[\w.-]*(:\w[\w.-]*)?", "USER or USER:GROUP")] | None
    ) = None
    source: ImagePath | Literal[False] | None = Field(
        default=None,
        description="Where the project's files go, or false. Default: /opt/project, and false for a stack.",
    )
    dockerignore: Line | None = Field(
        default=None,
        description="The file that says which of the project's files to leave out. Default: .dockerignore.",
    )
    setup: list[Line] = Field(default=[], description="Scripts to run as root once the venvs exist.")
    steps: Steps = Field(default=Steps(), description="Your own scripts and commands.")
    secrets: dict[Name, Secret] = Field(
        default={}, description="Mounted at /run/secrets/NAME for scripts and source builds."
    )
    ssh: bool = Field(default=False, description="Lend the ssh agent to git sources, source builds and scripts.")
    templates: Line | None = Field(
        default=None, description="A folder of templates that replace those of the same name."
    )
    venvs: dict[Name, VenvConfig] = Field(
        default={}, description="The first is on PATH. Default: one for each conflicting extra."
    )
    packages: dict[Name, PackageConfig] = Field(default={}, description="How to build a package from source.")
    commands: dict[Name, Command] = Field(default={}, description="Your own checks, which `verify` runs as a probe.")
    run: Run = Field(default=Run(), description="Defaults for the container of `imgtool run` and `imgtool shell`.")
    compilers: dict[Name, Compiler] = Field(default={}, description="Run-time compilers that `verify` builds with.")
    imports: Imports = Field(default=Imports(), description="Changes to what the `imports` probe imports.")
    advisories: list[Line] = Field(default=[], description="Files of known bad combinations, beside imgtool's own.")
    waive: list[Waiver] = []
    max_layer_gb: Annotated[float, Field(gt=0)] = Field(default=10, description="A larger layer is not pushed.")
    matrix: Matrix | None = None

    _implied_platforms: tuple[Platform, ...] = PrivateAttr(default=())
    _systems: tuple[str, ...] = PrivateAttr(default=())
    _names_a_gpu: bool = PrivateAttr(default=False)

    @model_validator(mode="wrap")
    @classmethod
    def _note_the_gpus_names(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        config = validate(data)
        if isinstance(data, dict):
            config._implied_platforms = platforms.implied(str(data.get("arch")))
            config._names_a_gpu = any(map(arch.system_named, arch.words(str(data.get("arch")))))
            config._systems = arch.systems(_as_text(data["arch"]) if config.arch else None)
        return config

    @property
    def systems(self) -> tuple[str, ...]:
        """Return the GPUs that `arch` named, before those names became numbers."""
        return self._systems

    @property
    def implied_platforms(self) -> tuple[Platform, ...]:
        """Return the CPU platforms that the GPU names in `arch` implied, before those names became numbers."""
        return self._implied_platforms

    @property
    def names_a_gpu(self) -> bool:
        """Return whether `arch` had a name such as h100, and not only numbers."""
        return self._names_a_gpu

    def overridden(self, settings: dict[str, object]) -> Self:
        """Return a copy with these keys changed. An invalid value raises ValidationError."""
        checked = self.model_validate(settings)
        merged = self.model_copy(update={key: getattr(checked, key) for key in settings})
        merged._implied_platforms = (checked if "arch" in settings else self).implied_platforms
        merged._systems = (checked if "arch" in settings else self).systems
        merged._names_a_gpu = (checked if "arch" in settings else self).names_a_gpu
        return merged

    @model_validator(mode="after")
    def _secrets_are_not_ours(self) -> Self:
        if taken := {"ca", "netrc"} & self.secrets.keys():
            raise ValueError(f"the secret {min(taken)!r} is imgtool's own, so give yours another name")
        return self
