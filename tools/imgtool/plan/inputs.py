"""What a Plan is made from, besides the config: a project's lock and its uv settings, read for one platform."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from imgtool.plan.model import Venv
from imgtool.plan.packages import File, Package
from imgtool.plan.platforms import Platform
from imgtool.plan.target import Target

# The image's copy of each local package is told to count as changed only when this variable does. uv would otherwise
# go by file times, which differ wherever an image is unpacked, and compile the package again on every `uv sync`.
REBUILD_VARIABLE = "IMGTOOL_REBUILD"


@dataclass(frozen=True)
class Resolved:
    """All that `check` needs."""

    name: str
    lock_sha256: str
    target: Target
    python_request: str
    venvs: tuple[Venv, ...]


@dataclass(frozen=True)
class BuildHints:
    """What the project says about building one package."""

    pinned: tuple[Package, ...] | None = None
    """Its dependency group build-NAME."""
    sees_dependencies: bool = False
    """It is in no-build-isolation-package."""
    requires: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    compiles: bool = True


@dataclass(frozen=True)
class Inputs:
    resolved: Resolved
    installers: Mapping[Platform, File]
    spare: File
    hints: Mapping[str, BuildHints] = field(default_factory=dict)
    folder: str = "/"
    """The project's, on this machine."""
    index: str | None = None
    """For build requirements, if it is not uv's default."""
