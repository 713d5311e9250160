"""What each step of a build knows about an image, and the options that steer it. The steps are in build.py.

Each record extends the one before it, so no step can be given an image too early. They share one list of findings.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

from imgprobe import findings
from imgprobe.findings import Finding
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgtool.config import waivers
from imgtool.config.platforms import Platform
from imgtool.console import note
from imgtool.context import Item
from imgtool.engine.bakefile import Caches, Options
from imgtool.engine.buildx import Builder
from imgtool.layers import Maker
from imgtool.plan import Plan
from imgtool.plan.inputs import Resolved
from imgtool.project.cells import Cell

if TYPE_CHECKING:
    from imgtool.engine.daemon import Daemon, Image
    from imgtool.registry import Registry


@dataclass(frozen=True)
class BuildOptions:
    network: str | None = None
    caches: Caches = field(default_factory=Caches)
    builders: Mapping[Platform | None, str] = field(default_factory=dict)
    min_free_gb: float | None = None
    verify: bool = True
    reverify: bool = False
    timeout: int = DEFAULT_TIMEOUT
    push: bool = False
    sbom_folder: Path | None = None
    pull: bool = False
    no_cache: bool = False
    jobs: int | None = None
    pack: bool = True
    debug: bool = False
    wheels: Path | None = None
    export: Path | None = None
    """In its name, {name} stands for the build's."""

    def export_path(self, build: "Build") -> Path | None:
        return Path(str(self.export).replace("{name}", build.name)) if self.export else None


@dataclass(eq=False, repr=False)
class Build:
    """One image, whose lock has been checked: a cell on one platform."""

    cell: Cell
    resolved: Resolved
    findings: list[Finding]

    @property
    def registry(self) -> "Registry":
        # `check` makes these records too, and starts sooner without Docker's SDK.
        from imgtool.registry import Registry

        return Registry(note, ca_bundle=self.cell.project.access.ca_bundle)

    @property
    def platform(self) -> Platform:
        return self.resolved.target.platform

    @property
    def name(self) -> str:
        if len(self.cell.platforms) > 1:
            return f"{self.cell.name}_{self.platform.name}"
        return self.cell.name

    @property
    def cache_key(self) -> str:
        """A cell keeps its cache whether its platforms are built together or apart, and projects may share a place."""
        return f"{self.cell.project.name}.{self.cell.name}.{self.platform.name}"

    @property
    def tag(self) -> str:
        return self.cell.tag

    @property
    def ok(self) -> bool:
        return findings.ok(self.findings)


@dataclass(eq=False, repr=False)
class Placed(Build):
    builder: Builder
    daemon: "Daemon"
    """The image is verified here: in the builder's daemon if it has one, and otherwise in the current one."""
    layers: Maker

    @property
    def keeps_manifests(self) -> bool:
        """zstd layers, attestations and exported caches all need this."""
        return not self.builder.in_engine or self.daemon.keeps_compressed_layers()


@dataclass(eq=False, repr=False)
class Planned(Placed):
    plan: Plan
    files: Mapping[str, Item]
    bake_options: Options
    caches: Caches


@dataclass(eq=False, repr=False)
class Verified(Planned):
    image: "Image"
    pushed_digest: str | None
    """A builder outside any daemon pushes by digest, before verification."""
    verification: Literal["native", "emulated", "audited", "none"] = "none"
    verification_reused: bool = False
    python_is_broken: bool = False
    """The probes were started, but the image's Python does not run, so none of them did."""
    sbom: Path | None = None

    @property
    def probed(self) -> bool:
        return self.verification == "native"


_Build = TypeVar("_Build", bound=Build)


def passing(builds: Sequence[_Build]) -> list[_Build]:
    """Leave out each cell that has failed on any platform."""
    failed = {build.cell.name for build in builds if not build.ok}
    return [build for build in builds if build.cell.name not in failed]


def grouped(builds: Sequence[_Build], key: Callable[[_Build], object]) -> list[list[_Build]]:
    return [[build for build in builds if key(build) == each] for each in dict.fromkeys(map(key, builds))]


def reports(builds: Sequence[Build]) -> dict[str, list[Finding]]:
    """Return each build's report, by name. Cells share the waivers, so the first lists those that none matched."""
    everything = [finding for build in builds for finding in build.findings]
    unmatched = waivers.unmatched(everything, builds[0].cell.project.config.waive, lock_checked=True)
    made = {}
    for build in builds:
        where = {"cell": build.cell.name, "platform": build.platform.docker}
        found = [build.cell.project.finding, *unmatched, *build.findings]
        made[build.name] = [replace(finding, evidence={**where, **finding.evidence}) for finding in found]
        unmatched = []
    return made
