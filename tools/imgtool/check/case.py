"""What a rule of `imgtool check` is given, and what it returns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from imgprobe.findings import Status
from imgprobe.gpus import Gpu
from imgprobe.versions import Version
from imgtool.config.schema import Config
from imgtool.locks import Package
from imgtool.plan import PlannedVenv
from imgtool.plan.inputs import Resolved

_LENT = re.compile(r"torch \S+|(triton|nvidia-\S+) [\d.]+")


@dataclass(frozen=True)
class Case:
    venv: PlannedVenv
    resolved: Resolved
    config: Config
    gpus: Sequence[Gpu]
    toolkit: PlannedVenv | None
    """This venv's wheels become /usr/local/cuda. It is None if the base image provides that, or nothing does."""
    driver: Version | None

    @property
    def base_torch(self) -> str | None:
        """Return the version of the torch that the venv gets from the base image, if that was read."""
        return self.resolved.base.torch_for(self.venv) if self.resolved.base else None

    @property
    def base_cuda(self) -> str | None:
        """Return the CUDA that the base's torch is built for. It is empty for a build without CUDA."""
        return self.resolved.base.cuda if self.resolved.base and self.base_torch else None

    @property
    def torch_release(self) -> str | None:
        """Return the venv's torch, as far as tables can judge it. NVIDIA's pre-releases have later changes in them."""
        is_release = self.base_torch and re.fullmatch(r"[\d.]+(\+.*)?", self.base_torch)
        return self.base_torch if is_release else self.venv.versions.get("torch")

    @property
    def with_base(self) -> "Case":
        """Return the case with the base's torch, Triton and NVIDIA wheels in the venv, if they are stock releases."""
        if not (self.resolved.base and self.base_torch and self.torch_release):
            return self
        lent = (
            Package(name, version)
            for name, version in self.resolved.base.versions.items()
            if name not in self.venv.versions and _LENT.fullmatch(f"{name} {version}")
        )
        return replace(self, venv=replace(self.venv, packages=(*self.venv.packages, *lent)))

    def required_by(self, name: str) -> list[str]:
        """Return the packages of the venv that require this one."""
        return [each for each in self.venv.versions if name in self.venv.requires.get(each, ())]

    def is_direct(self, name: str) -> bool:
        """Return whether the project asks for the package itself, rather than getting it with another."""
        asked = any(name in self.venv.requires.get(each, ()) for each in self.resolved.local_packages)
        return asked or not self.required_by(name)

    def named(self, names: Iterable[str]) -> str:
        """List the packages with their locked versions, for use in a sentence."""
        return listed([f"{name} {self.venv.versions[name]}".strip() for name in names])


@dataclass(frozen=True)
class Verdict:
    status: Status
    gpu: Gpu | None
    message: str
    remedy: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    """This replaces the finding id that the rule's name would give."""


def listed(words: Sequence[str]) -> str:
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"
