"""The Plan: everything that a Dockerfile is rendered from."""

from dataclasses import dataclass

from imgprobe.arch import ArchSet
from imgtool.plan.packages import File, Package
from imgtool.plan.platforms import Platform

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Venv:
    name: str
    path: str
    python: str
    packages: tuple[Package, ...]

    @property
    def site_packages(self) -> str:
        return f"{self.path}/lib/python{self.python}/site-packages"

    @property
    def versions(self) -> dict[str, str]:
        return {package.name: package.version for package in self.packages}


@dataclass(frozen=True)
class Part:
    """The wheels that one stage installs into one venv."""

    venv: Venv
    packages: tuple[Package, ...]

    @property
    def lock_name(self) -> str:
        return f"pylock.{self.venv.name}.toml"


@dataclass(frozen=True)
class Layer:
    name: str
    parts: tuple[Part, ...]
    large: bool


@dataclass(frozen=True)
class SourceBuild:
    name: str
    venv: Venv
    source: File
    layers: tuple[Layer, ...]
    """The large wheels that the compile needs, taken from the image's own stages."""
    needs: Part
    """The rest of what it needs."""
    env: Pairs
    prepare: str | None
    """A script of docker/runtime that edits the source first."""


@dataclass(frozen=True)
class Plan:
    name: str
    arch: ArchSet
    platform: Platform
    base: str
    python: str
    apt: tuple[str, ...]
    installer: File
    venvs: tuple[Venv, ...]
    layers: tuple[Layer, ...]
    builds: tuple[SourceBuild, ...]
    toolkit: str | None
    """The folder of NVIDIA's wheels that appears as /usr/local/cuda."""
    path: tuple[str, ...]
    env: Pairs
    patch_arguments: tuple[str, ...]
    labels: Pairs

    @property
    def stacking(self) -> tuple[str, ...]:
        """The stages whose files make up the image, lowest first. The order also settles who owns a shared path."""
        large = [layer.name for layer in self.layers if layer.large]
        small = [layer.name for layer in self.layers if not layer.large]
        return (*large, *(build.name for build in self.builds), *small)

    @property
    def downloads(self) -> frozenset[File]:
        packages = [package for venv in self.venvs for package in venv.packages]
        packages += [package for build in self.builds for package in build.needs.packages]
        return frozenset([self.installer, *(package.files[0] for package in packages if package.files)])
