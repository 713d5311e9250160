"""The Plan: everything that a Dockerfile is rendered from. This package takes values and returns values."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from imgprobe import waivers
from imgprobe.arch import ArchSet
from imgprobe.assembler.selection import Mode
from imgprobe.declarations import Declarations
from imgtool.config.platforms import Platform
from imgtool.config.schema import StepTable, Waiver
from imgtool.locks import File, Git, Package

Pairs = tuple[tuple[str, str], ...]
# A Dockerfile has no way to write a line break in a value, so one is passed in as this build argument.
NEWLINE = "IMGTOOL_NEWLINE"
# This folder comes before the real uv on PATH, and has docker/runtime/uv-launcher under that name.
LAUNCHERS = "/opt/imgtool/bin"
_MOST_BUILT_LAYERS = 8
# A line of a Dockerfile may have 64 kB.
_MOST_NAMED = 300
LARGE = 30 * 2**20
# For an index that does not give sizes.
_USUALLY_LARGE = re.compile(r"nvidia-.*|torch|triton|vllm|flash-attn|flashinfer-.*|transformer-engine-cu\d+")


def size(package: Package) -> int:
    guess = 10 * LARGE if _USUALLY_LARGE.fullmatch(package.name) else 0
    return max((guess if file.size is None else file.size for file in package.files), default=0)


@dataclass(frozen=True, eq=False)
class PlannedVenv:
    name: str
    path: str
    python: str
    packages: tuple[Package, ...]
    requires: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """This maps each package to its direct dependencies, as uv reports them."""
    system_site_packages: bool = False

    @property
    def site_packages(self) -> str:
        return f"{self.path}/lib/python{self.python}/site-packages"

    @cached_property
    def versions(self) -> dict[str, str]:
        return {package.name: package.version for package in self.packages}

    @property
    def triton(self) -> str | None:
        return self.versions.get("triton") or self.versions.get("pytorch-triton")

    def with_requirements(self, names: Iterable[str]) -> tuple[Package, ...]:
        reached, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in reached and name in self.versions:
                reached.add(name)
                pending += self.requires.get(name, ())
        return tuple(package for package in self.packages if package.name in reached)


@dataclass(frozen=True)
class WheelSet:
    """The wheels that one stage installs into one venv."""

    venv: PlannedVenv
    packages: tuple[Package, ...]

    @property
    def lock_name(self) -> str:
        return f"pylock.{self.venv.name}.toml"


@dataclass(frozen=True)
class Layer:
    name: str
    parts: tuple[WheelSet, ...]
    large: bool
    unread: bool
    """None of imgtool's own steps reads its files."""

    @property
    def packages(self) -> list[Package]:
        return list(dict.fromkeys(package for part in self.parts for package in part.packages))

    @property
    def targets(self) -> tuple[str, ...]:
        """These arguments tell install_wheels.py which lock file to install into which venv."""
        return tuple(f"{part.venv.path}=/locks/{part.lock_name}" for part in self.parts)


@dataclass(frozen=True)
class Pile:
    """A stage that only puts layers of wheels on another, so that a ready image can stand in for it."""

    name: str
    parent: str
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class CompileStage:
    """A stage that compiles start from."""

    name: str
    layers: tuple[Layer, ...]
    """The stage copies the large wheels that it needs from these layers of the image."""
    needs: WheelSet
    """The stage installs these wheels itself, because they have no layer of their own."""
    toolkit: str | None
    """This folder of NVIDIA's wheels becomes /usr/local/cuda in the stage."""
    build_tools: Literal["below", "above", "on demand"] = "below"
    """This says where ccache, git and make are. With them above the wheels, those are the image's own lowest layers."""

    @property
    def pile(self) -> Pile:
        return Pile(f"{self.name}-wheels", "packages" if self.build_tools == "above" else "compilers", self.layers)

    @property
    def prefix(self) -> str:
        """Builds see the venv at this path. setuptools would expand a `$` in it, and make would split it at a space."""
        return self.needs.venv.path if re.fullmatch(r"[\w./-]+", self.needs.venv.path, re.ASCII) else "/builder"

    @property
    def link_arguments(self) -> tuple[str, ...]:
        """These are the arguments of link_cuda.py. There are none if the stage has no wheels."""
        if not self.layers and not self.needs.packages:
            return ()
        options = [f"--toolkit={self.toolkit}"] if self.toolkit else []
        return (*options, self.needs.venv.site_packages)


@dataclass(frozen=True)
class SourceBuild:
    name: str
    package: Package
    builder: CompileStage
    git: Git | None
    archive: File | None
    """This is the sdist, or the address of a local git repository, whose commit the context contains as an archive."""
    env: Pairs
    prepare: str | None
    """This script from docker/runtime edits the source first."""
    folder: str
    """The build runs in this folder of its stage."""
    requires: tuple[str, ...]
    """These are installed as well as the build requirements that the package declares."""
    config_settings: Mapping[str, Any]
    nvcc_threads: int
    origin: Mapping[str, Any]
    """These JSON files, by name, go into the installed package's metadata to say where it came from."""
    venvs: tuple[PlannedVenv, ...]
    """The built wheel is installed into each of these."""
    files: tuple[str, ...] = ()
    """The build also reads the project's files that these patterns match."""
    patches: tuple[str, ...] = ()
    compiles: bool = True
    prebuilt: bool = False
    """The context has its wheel, so nothing is compiled."""

    @property
    def command(self) -> tuple[str, ...]:
        words = [f"{self.builder.prefix}/bin/python", "/tools/build_wheel.py", self.folder]
        if self.package.editable:
            words.append("--editable")
        words += [f"--requires={each}" for each in self.requires]
        if self.config_settings:
            words.append(f"--settings={json.dumps(self.config_settings)}")
        if self.nvcc_threads > 1:
            words.append(f"--threads={self.nvcc_threads}")
        return tuple(words)

    @property
    def install_arguments(self) -> tuple[str, ...]:
        return (f"--origin={json.dumps(self.origin)}", *(venv.path for venv in self.venvs))


@dataclass(frozen=True)
class PlannedStep:
    place: Literal["system", "build", "final"]
    index: int
    config: StepTable

    @property
    def name(self) -> str:
        return f"{self.place}-{self.index}"

    @property
    def key(self) -> str:
        return f"steps.{self.place}[{self.index}]"


@dataclass(frozen=True)
class Plan:
    name: str
    arch: ArchSet
    platform: Platform
    base: str
    python: str
    python_request: str
    apt: tuple[str, ...]
    installers: Mapping[Platform, File]
    """The build installs uv from these wheels."""
    cross: bool
    """This is true if the image is for another CPU architecture than the builder's."""
    spare: File | None
    venvs: tuple[PlannedVenv, ...]
    layers: tuple[Layer, ...]
    builds: tuple[SourceBuild, ...]
    toolkit: str | None
    """This folder of NVIDIA's wheels becomes /usr/local/cuda."""
    needs_base_toolkit: bool
    path: tuple[str, ...]
    env: Pairs
    setup: tuple[str, ...]
    secrets: tuple[str, ...]
    ssh: bool
    ptxas_mode: Mode
    waivers: tuple[Waiver, ...]
    home: str
    """The project's folder is at this path in the image, or would be if it were copied."""
    workdir: str | None
    """This equals `home` if the project's files are in the image."""
    user: str | None
    commands: str | None
    """The image stores the config's [commands] as this JSON."""
    labels: Pairs
    declarations: Declarations = field(default_factory=Declarations)
    """The image stores these for the `imports` probe."""
    base_torch: tuple[str, ...] = ()
    """The venvs at these paths must get torch from the base image."""
    base_requirements: tuple[str, ...] = ()
    """The packages that those venvs get from the base must meet these."""
    records: Mapping[str, str] = field(default_factory=dict)
    """The image stores each of these texts in /etc/imgtool, under its name."""
    build_base: str | None = None
    build_apt: tuple[str, ...] = ()
    system_steps: tuple[PlannedStep, ...] = ()
    build_steps: tuple[PlannedStep, ...] = ()
    final_steps: tuple[PlannedStep, ...] = ()
    kept: tuple[str, ...] = ()
    """The image copies these paths from what the build steps made."""
    env_prepend: Pairs = ()
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ("bash",)
    project_folders: tuple[str, ...] = ()
    """The image has the project's files in these folders: `workdir`, and those of packages outside it."""
    uv_pin: str | None = None
    """The image gets a uv of these versions from `index`, in place of imgtool's own."""
    index: str | None = None
    rdma: bool = False
    python_mirror: str | None = None
    gzip: bool = False
    jobs: int | None = None
    """At most this many layers of wheels are installed at once."""

    @property
    def bases(self) -> list[str]:
        return list(filter(None, (self.base, self.build_base)))

    @property
    def names_a_user(self) -> bool:
        """Return whether `user` has a name in it, which unlike a number must exist in the image."""
        return self.user is not None and not self.user.replace(":", "").isdecimal()

    @property
    def builders(self) -> tuple[CompileStage, ...]:
        return tuple({build.builder.name: build.builder for build in self.builds}.values())

    @property
    def bundles(self) -> dict[str, list[str]]:
        """These stages join built packages into one layer: the editable ones, and the others if there are many."""
        many = sum(not build.package.editable for build in self.builds) > _MOST_BUILT_LAYERS
        bundles: dict[str, list[str]] = {}
        for build in self.builds:
            number = zlib.crc32(build.package.name.encode()) % _MOST_BUILT_LAYERS
            if build.package.editable or many:
                name = "editable" if build.package.editable else f"bundle-{number}"
                bundles.setdefault(name, []).append(f"built-{build.name}")
        return dict(sorted(bundles.items()))

    @property
    def built_layers(self) -> list[str]:
        """These stages have the packages that are built from source, apart from the editable ones."""
        single = [f"built-{build.name}" for build in self.builds if not build.package.editable]
        return [name for name in self.bundles if name != "editable"] or single

    @property
    def early(self) -> Pile:
        return Pile("wheels", "packages", tuple(layer for layer in self.layers if layer not in self.late.layers))

    @cached_property
    def late(self) -> Pile:
        """These layers go above every RUN, so a change to one runs nothing. A setup script may read any layer."""
        return Pile("late-wheels", "patched", tuple(x for x in self.layers if x.unread and not self.setup))

    @property
    def piles(self) -> list[Pile]:
        """Each comes before those whose lowest layers are its own."""
        of_builders = sorted((builder.pile for builder in self.builders), key=lambda pile: len(pile.layers))
        return [pile for pile in (*of_builders, self.early, self.late) if pile.layers]

    @property
    def compile_parent(self) -> str:
        if self.build_apt or self.build_steps:
            return "build-steps"
        return "build-packages" if self.build_base else "packages"

    @property
    def changeable_layers(self) -> int:
        """So many of the image's top layers have only the `late` wheels, the project's files and its declarations."""
        if self.final_steps or (self.user and not self.workdir):
            return 0
        of_project = 1 + ("editable" in self.bundles) if self.workdir else 0
        return len(self.late.layers) + 1 + bool(self.uv_pin) + of_project

    @property
    def locks(self) -> tuple[tuple[str, WheelSet], ...]:
        """Return each stage that installs wheels, with each of its parts."""
        needs = [(builder.name, builder.needs) for builder in self.builders if builder.needs.packages]
        return (*((layer.name, part) for layer in self.layers for part in layer.parts), *needs)

    @property
    def addresses(self) -> frozenset[str]:
        """Return every URL that a build downloads from."""
        packages = [*(p for _, part in self.locks for p in part.packages), *(build.package for build in self.builds)]
        files = [*self.installers.values(), self.spare, *(file for package in packages for file in package.files)]
        others = [package.git.url for package in packages if package.git]
        others += [url for build in self.builds for name, url in build.env if name == "UV_DEFAULT_INDEX"]
        if self.python_mirror:
            others.append(self.python_mirror)
        if self.uv_pin and self.index:
            others.append(self.index)
        return frozenset([*(file.url for file in files if file), *others])

    @cached_property
    def turns(self) -> dict[str, str]:
        """These mounts make layers queue. Their ids and locking are no part of BuildKit's cache key."""
        mount = "--mount=type=cache,id=imgtool-turn-{},target=/run/imgtool-turn,sharing={}"
        if not self.jobs:
            return {layer.name: mount.format(0, "shared") for layer in self.layers}
        sizes = {x.name: sum(size(each) for part in x.parts for each in part.packages) + 1 for x in self.layers}
        loads, found = [0] * min(self.jobs, len(sizes)), {}
        for name in sorted(sizes, key=lambda each: -sizes[each]):
            queue = loads.index(min(loads))
            loads[queue] += sizes[name]
            found[name] = mount.format(queue + 1, "locked")
        return found

    @cached_property
    def layer_folders(self) -> dict[str, str]:
        """Each leads to a stage's /imgtool-layer/ by way of its packages' names, which `docker history` then shows."""
        contents = {layer.name: layer.packages for layer in self.layers}
        contents |= {f"built-{build.name}": [build.package] for build in self.builds}
        contents |= {name: [x for stage in stages for x in contents[stage]] for name, stages in self.bundles.items()}
        return {stage: f"/{_named(packages)}/../imgtool-layer/" for stage, packages in contents.items()}

    @property
    def cross_arguments(self) -> tuple[str, ...]:
        return (f"--machine={self.platform.machine}",) if self.cross else ()

    @property
    def link_arguments(self) -> tuple[str, ...]:
        options = []
        if self.toolkit:
            options.append(f"--toolkit={self.toolkit}")
        if self.needs_base_toolkit:
            options.append("--need-toolkit")
        return (*options, *(venv.site_packages for venv in self.venvs))

    @property
    def uv_arguments(self) -> tuple[str, ...]:
        """These arguments tell `uv pip install` which uv the project asks for."""
        options = [f"--default-index={self.index}"] if self.index else []
        return (*options, f"uv{self.uv_pin}")

    @property
    def owner_arguments(self) -> tuple[str, ...]:
        """These arguments tell give-to-user what the image's user may write to."""
        return (*(f"--venv={venv.path}" for venv in self.venvs), *self.project_folders)

    @property
    def patch_arguments(self) -> tuple[str, ...]:
        words = [f"--arch={self.arch}", f"--ptxas-mode={self.ptxas_mode}", "--all"]
        words += [f"--venv={venv.path}" for venv in self.venvs]
        if self.spare:
            words.append("--spare=/spare/ptxas")
        return (*words, *waiver_arguments(self.waivers), "--record")


def waiver_arguments(configured: Iterable[Waiver]) -> list[str]:
    """Return the arguments that waive failures of `imgprobe patch`. The reasons stay out of the image's history."""
    own = [replace(each.rule, reason="see the config.") for each in configured if each.id.startswith("patch.")]
    return [f"--waive={waivers.to_json(own)}"] if own else []


def _named(packages: Iterable[Package]) -> str:
    largest_first = sorted(packages, key=lambda each: (-size(each), each.name))
    names = list(dict.fromkeys(f"{each.name}=={each.version}".rstrip("=") for each in largest_first))
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and-{len(names) - _MOST_NAMED}-more"]
    return re.sub(r"[^\w.,=+-]", "_", ",".join(names))


def stage_name(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")
