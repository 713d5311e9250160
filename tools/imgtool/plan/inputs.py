"""What a Plan is made from, besides the config: a project's lock and its uv settings, read for one platform."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from imgtool.config.advisory_file import Advisory
from imgtool.config.platforms import Platform
from imgtool.locks import File, Package, Resolution, Target
from imgtool.plan import PlannedVenv

# The image's copy of each local package is told to count as changed only when this variable does. uv would otherwise
# go by file times, which differ wherever an image is unpacked, and compile the package again on every `uv sync`.
REBUILD_VARIABLE = "IMGTOOL_REBUILD"


NvccNeed = Literal["required", "optional", "none", "unknown"]


@dataclass(frozen=True)
class NvccUse:
    """Whether building one package from source runs nvcc."""

    need: NvccNeed = "unknown"
    build_group: tuple[Package, ...] | None = None
    """The build sees these packages, from the dependency group build-NAME, in place of the venv."""
    shared_group: tuple[Package, ...] = ()
    """Otherwise it also sees these, from the config's build-group."""


@dataclass(frozen=True)
class BaseContents:
    """What a base image's own Python says that it has."""

    machine: str
    python: str = ""
    """This is empty if the base has no python3."""
    versions: Mapping[str, str] = field(default_factory=dict)
    tied_to_torch: Sequence[str] = ()
    """These are torch, Triton, and the packages that are compiled against that torch."""
    cuda: str | None = None
    """Its torch is built for this CUDA. It is empty for a torch without CUDA, and None if that is not known."""

    def torch_for(self, venv: PlannedVenv) -> str | None:
        """Return the version of the base's torch, if that is the one which the venv imports."""
        is_seen = venv.system_site_packages and venv.python == self.python and "torch" not in venv.versions
        return self.versions.get("torch") if is_seen else None


@dataclass(frozen=True)
class Resolved:
    """A project's lock as read for one platform, which is all that `check` needs."""

    name: str
    lock_sha256: str
    target: Target
    python_request: str
    venvs: tuple[PlannedVenv, ...]
    resolutions: Mapping[str, Resolution] = field(default_factory=dict)
    """This has what the lock says of each venv, by the venv's path."""
    local_packages: frozenset[str] = frozenset()
    """These are the project itself, and the packages that come from its folders."""
    overridden: frozenset[str] = frozenset()
    """The project names these packages in override-dependencies or exclude-dependencies."""
    nvcc_uses: Mapping[str, NvccUse] = field(default_factory=dict)
    advisories: tuple[Advisory, ...] = ()
    records: Mapping[str, str] = field(default_factory=dict)
    """If there is no uv.lock, the image stores each of these texts in /etc/imgtool, under its name."""
    base: BaseContents | None = None
    """The base is read only if a venv may get torch from it, and Docker has it for this platform."""
    base_torch: tuple[str, ...] = ()
    """The venvs at these paths must get torch from the base image."""


@dataclass(frozen=True)
class BuildHints:
    """What the project says about building one package."""

    pinned: tuple[Package, ...] | None = None
    """These packages are in the dependency group build-NAME, if the project has one."""
    sees_dependencies: bool = False
    """The package is listed in no-build-isolation-package."""
    requires: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    compiles: bool = True
    match_runtime: tuple[str, ...] = ()
    """The build must have the venv's own version of each of these requirements."""
    git_version: str | None = None
    locked_requirements: tuple[str, ...] = ()
    """`imgtool lock` chose these versions of its build requirements."""


@dataclass(frozen=True)
class Revision:
    commit: str
    dirty: bool
    """Tracked files have changed since that commit."""


@dataclass(frozen=True)
class Inputs:
    resolved: Resolved
    installers: Mapping[Platform, File]
    spare: File
    hints: Mapping[str, BuildHints] = field(default_factory=dict)
    folder: str = "/"
    """The project is in this folder on this machine."""
    index: str | None = None
    """Build requirements come from this package index. None means uv's default."""
    revision: Revision | None = None
    uv_pin: str | None = None
    """The image needs a uv of these versions in place of imgtool's own."""
    python_mirror: str | None = None
    """uv downloads a Python from here, if the base and apt have none that suits."""
