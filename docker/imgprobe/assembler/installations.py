"""The Tritons of a venv: the one that `import triton` gives, and any forks under other names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from imgprobe.assembler import releases
from imgprobe.assembler.releases import Release
from imgprobe.gpus import Gpu
from imgprobe.system.venvs import LIBRARIES, Venv


@dataclass(frozen=True)
class Installation:
    module: str
    folder: str
    distribution: str
    version: str
    """This is empty if no metadata gives it."""

    @property
    def is_upstream(self) -> bool:
        return self.distribution in LIBRARIES["triton"]

    @property
    def title(self) -> str:
        name = "Triton" if self.is_upstream else self.distribution
        return f"{name} {self.version or 'of unknown version'}"

    @property
    def site_packages(self) -> Path:
        return Path(self.folder).parents[self.module.count(".")]

    @property
    def release(self) -> Release | None:
        """A fork's version number says nothing about which ptxas it ships or accepts."""
        return releases.lookup(self.version) if self.is_upstream else None

    def upgrade_needed(self, gpu: Gpu) -> str | None:
        return releases.upgrade_needed(self.version, gpu) if self.is_upstream else None

    def subject(self, venv: Venv) -> str:
        """What its findings are about. A fork has its own subject, so that it can be waived alone."""
        return venv.root if self.module == "triton" else self.folder


def default(venv: Venv) -> Installation:
    """The one that `import triton` gives. Some forks install under that name too."""
    if "triton" in venv.tritons and not venv.version("triton"):
        return Installation("triton", **venv.tritons["triton"])
    return Installation("triton", venv.folders["triton"], "triton", venv.version("triton") or "")


def forks(venv: Venv) -> list[Installation]:
    return [Installation(module, **found) for module, found in venv.tritons.items() if module != "triton"]
