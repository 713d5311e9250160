"""What is known of one image, for `inspect` and `diff`."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from imgprobe import __version__, arch, drivers, gpus, masking, versions
from imgprobe.arch import ArchSet
from imgprobe.audit.contents import Contents, InstalledPackage
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.report import summary
from imgtool.console import note
from imgtool.engine.daemon import Daemon, HistoryLayer, Image
from imgtool.plan import labels
from imgtool.store import history

SCHEMA = 1
_USUAL_TARGETS = "9.0,10.0,10.3"


@dataclass(frozen=True)
class Description:
    image: Image
    layers: Sequence[HistoryLayer]
    contents: Contents
    verification: Sequence[Finding]
    """These are the latest findings of the verifications that ran on this machine."""

    @property
    def size(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def built_for(self) -> Sequence[Gpu]:
        try:
            return arch.parse(self.image.labels.get(labels.ARCH, "")).gpus
        except BadInput:
            return ()

    @property
    def oldest_driver(self) -> int | None:
        needs = (
            drivers.for_cuda(major) for each in self.contents.versions["CUDA"] for major in versions.parse(each)[:1]
        )
        return max(needs, default=0) or None

    @property
    def verified_for(self) -> dict[str, str]:
        """Return a sentence for each target that a verification was about."""
        named = {finding.arch for finding in self.verification if finding.arch}
        gpus = arch.parse(",".join(named)).gpus if named else ()
        return {gpu.arch: summary.sentence(gpu, self.verification) for gpu in gpus}

    def masked(self, text: str, name: str = "") -> str:
        """Anyone's image may have a secret in its environment or its history. `name` is that of a variable."""
        if masking.is_secret_name(name) and masking.is_secret(name, text):
            return masking.MASK
        # The history has a value with spaces in it unquoted, and has each build argument's value before a RUN.
        if arguments := re.match(r"(RUN )?\|\d+ (.*?) (/bin/|$)", text, re.DOTALL):
            pairs = re.findall(r"(\w+)=(.*?)(?= \w+=|$)", arguments[2], re.DOTALL)
            for argument, value in pairs:
                if masking.is_secret(argument, value):
                    text = text.replace(f"{argument}={value}", f"{argument}={masking.MASK}")
        return masking.mask(masking.mask(text, self.image.env), self._history_variables)

    @cached_property
    def _history_variables(self) -> dict[str, str]:
        """A secret that one layer is given by name may stand bare in another."""
        words = (word for layer in self.layers for word in layer.created_by.split() if "=" in word)
        return dict(word.partition("=")[::2] for word in words)

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "image": self.image.title,
            "id": self.image.id,
            "platform": f"linux/{self.image.machine}",
            "bytes": self.size,
            "built_for": [gpu.arch for gpu in self.built_for],
            "verified_for": self.verified_for,
            "versions": self.contents.versions,
            "oldest_driver": self.oldest_driver,
            "packages": [asdict(package) for package in self.contents.packages],
            "layers": [{"bytes": each.bytes, "created_by": self.masked(each.created_by)} for each in self.layers],
        }


def targets(asked: ArchSet | None, *described: Description) -> Sequence[Gpu]:
    named = ",".join(gpu.arch for each in described for gpu in each.built_for)
    return (asked or arch.parse(named or _USUAL_TARGETS)).gpus


def describe(daemon: Daemon, image: Image) -> Description:
    def read() -> object:
        from imgtool.launchers import image_reading

        note(f"Reading the files of {image.title}.")
        return asdict(image_reading.read_contents(daemon, image, note))

    # Another release may know other GPUs.
    release = hashlib.sha256(repr((__version__, list(gpus.BY_ARCH))).encode()).hexdigest()[:8]
    contents = Contents.of_json(history.remembered(image.id, f"contents-{release}", read))

    def masked_layers() -> object:
        raw = Description(image, daemon.layers(image), contents, ())
        return [asdict(replace(each, created_by=raw.masked(each.created_by))) for each in raw.layers]

    layers = history.remembered(image.id, "layers", masked_layers)
    return Description(image, [HistoryLayer(**each) for each in layers], contents, history.latest_findings(image.id))


@dataclass(frozen=True)
class Change:
    """`old` is None for what was added, and `new` for what was removed."""

    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class PackageChange(Change):
    place: str
    bytes: int
    """The package grew by this much."""


@dataclass(frozen=True)
class CodeChange(Change):
    """`old` and `new` say how the package's code serves the GPU, such as `native` or `ptx-only`."""

    place: str
    arch: str


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    old_bytes: int
    new_bytes: int
    pull_bytes: int
    pull_layers: int
    packages: list[PackageChange]
    environment: list[Change]
    settings: list[Change]
    gpu_code: list[CodeChange]


def compare(old: Description, new: Description, gpus: Sequence[Gpu], to_pull: Sequence[int]) -> Comparison:
    before, after = _by_place(old), _by_place(new)
    pairs = {key: (before.get(key), after.get(key)) for key in sorted({*before, *after})}
    packages, code = [], []
    for (name, place), (first, second) in pairs.items():
        versions = [each.version if each else None for each in (first, second)]
        growth = (second.bytes if second else 0) - (first.bytes if first else 0)
        if versions[0] != versions[1]:
            packages.append(PackageChange(name, versions[0], versions[1], place, growth))
        for gpu in gpus:
            kinds = [each.serves.get(gpu.arch) if each else None for each in (first, second)]
            if kinds[0] != kinds[1]:
                code.append(CodeChange(name, kinds[0], kinds[1], place, gpu.arch))
    return Comparison(
        old.image.title,
        new.image.title,
        old.size,
        new.size,
        sum(to_pull),
        len(to_pull),
        packages,
        list(_changes(old, old.image.env, new, new.image.env)),
        list(_changes(old, _settings(old), new, _settings(new))),
        code,
    )


def _by_place(described: Description) -> dict[tuple[str, str], InstalledPackage]:
    return {(each.name, each.place): each for each in described.contents.packages}


def _settings(described: Description) -> dict[str, str]:
    image = described.image
    settings = {
        "platform": f"linux/{image.machine}",
        "user": image.user,
        "working folder": image.workdir,
        "entrypoint": shlex.join(image.entrypoint),
        "command": shlex.join(image.cmd),
        "targets": ",".join(gpu.arch for gpu in described.built_for),
    }
    return {name: value for name, value in settings.items() if value}


def _changes(
    old: Description, before: Mapping[str, str], new: Description, after: Mapping[str, str]
) -> Iterator[Change]:
    for name in sorted({*before, *after}):
        if before.get(name) != after.get(name):
            first = old.masked(before[name], name) if name in before else None
            yield Change(name, first, new.masked(after[name], name) if name in after else None)
