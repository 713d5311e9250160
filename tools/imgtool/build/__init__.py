"""The record that goes through a build, and the options that steer it. The steps are in build.py."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from imgprobe import findings
from imgprobe.findings import Finding
from imgprobe.probe_list import DEFAULT_TIMEOUT
from imgtool.config import waivers
from imgtool.config.platforms import Platform
from imgtool.console import note
from imgtool.context import Item
from imgtool.engine.bakefile import Caches, Options
from imgtool.engine.buildx import Builder
from imgtool.plan import Plan
from imgtool.plan.inputs import Resolved
from imgtool.project.cells import Cell
from imgtool.store.image_inputs import ImageInputs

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
    wheels: Path | None = None
    export: Path | None = None
    """In its name, {name} stands for the build's."""

    def export_path(self, build: "Build") -> Path | None:
        return Path(str(self.export).replace("{name}", build.name)) if self.export else None


@dataclass(eq=False, repr=False)
class Build:
    """One image: a cell on one platform. The fields are in the order in which the steps fill them."""

    cell: Cell
    resolved: Resolved
    findings: list[Finding]

    builder: Builder = field(init=False)
    daemon: "Daemon" = field(init=False)
    """The image is verified here: in the builder's daemon if it has one, and otherwise in the current one."""

    plan: Plan = field(init=False)
    files: Mapping[str, Item] = field(init=False)
    bake_options: Options = field(init=False)

    inputs: ImageInputs = field(init=False)
    fingerprint: str | None = None
    """This is a digest of everything that decides the image, if all of that is known."""

    stages_that_ran: Collection[str] = ()
    image_ids: Sequence[str] = ()
    """The image has one of these ids. There are none if the build failed."""
    pushed_digest: str | None = None
    """A builder outside any daemon pushes by digest, before verification."""
    image: "Image | None" = None

    verification: Literal["native", "emulated", "audited", "none"] = "none"
    verification_reused: bool = False
    python_is_broken: bool = False
    """The probes were started, but the image's Python does not run, so none of them did."""
    sbom: Path | None = None

    @property
    def probed(self) -> bool:
        return self.verification == "native"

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
    def tag(self) -> str:
        return self.cell.tag

    @property
    def ok(self) -> bool:
        return findings.ok(self.findings)

    @property
    def keeps_manifests(self) -> bool:
        """zstd layers, attestations and exported caches all need this."""
        return not self.builder.in_engine or self.daemon.keeps_compressed_layers()


def passing(builds: Sequence[Build]) -> list[Build]:
    """Leave out each cell that has failed on any platform."""
    failed = {build.cell.name for build in builds if not build.ok}
    return [build for build in builds if build.cell.name not in failed]


def by_cell(builds: Sequence[Build]) -> list[list[Build]]:
    names = dict.fromkeys(build.cell.name for build in builds)
    return [[build for build in builds if build.cell.name == name] for name in names]


def by_builder(builds: Sequence[Build]) -> list[list[Build]]:
    builders = dict.fromkeys(build.builder for build in builds)
    return [[build for build in builds if build.builder == builder] for builder in builders]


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
