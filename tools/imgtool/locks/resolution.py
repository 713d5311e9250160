"""The packages of one venv of a project that has no uv.lock, and how uv is asked for them."""

import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.metadata import parse_email
from packaging.utils import canonicalize_name

from imgprobe.errors import BadInput
from imgtool.locks import pylock_file, requirements_files, uv
from imgtool.locks.pip_inputs import PipInputs
from imgtool.locks.pylock_file import Graph
from imgtool.plan.packages import Package
from imgtool.plan.target import Target

# This is the newest glibc that uv has a name for. The build picks among the wheels by the image's own.
_MANYLINUX = "manylinux_2_40"


@dataclass(frozen=True)
class Resolution:
    packages: tuple[Package, ...]
    requires: Graph
    direct: frozenset[str] | None
    """The project asks for these packages itself. It is None if a lock does not say."""
    origin: str
    """This names the files that the packages came from."""
    unpinned: tuple[str, ...] = ()
    """uv chose the versions of these packages just now."""
    from_base: tuple[str, ...] = ()
    """These packages were left to the base image."""
    inputs_digest: str = ""

    def entries(self, project: Path, marker: str = "") -> list[dict[str, Any]]:
        names = {package.name for package in self.packages}
        return [
            pylock_file.entry_of(each, self.requires.get(each.name, frozenset()) & names, project, marker)
            for each in self.packages
        ]

    @property
    def notes(self) -> dict[str, Any]:
        """A pylock.toml that imgtool writes keeps these in its [tool.imgtool] table."""
        notes: dict[str, Any] = {"inputs-sha256": self.inputs_digest, "from-base": list(self.from_base)}
        if self.direct is not None:
            notes["direct"] = sorted(self.direct)
        return notes


def resolve(
    folder: Path, inputs: PipInputs, target: Target, env: Mapping[str, str], preferred: Sequence[str] = ()
) -> Resolution:
    """Ask uv for the packages, keeping to the `preferred` pins where it can. Raises UvFailed."""
    builds = inputs.in_files.has_local_packages or bool(inputs.lines)
    builds = builds or any(each.endswith("pyproject.toml") for each in inputs.arguments)
    metadata: list[dict[str, object]] = []

    def run(*arguments: str) -> str:
        while True:
            try:
                return uv.run_in_copy(folder, *arguments, env=env, builds=builds, metadata=metadata)
            except uv.UvFailed as error:
                published = _published_metadata(folder, str(error))
                if not published or published in metadata:
                    raise
                metadata.append(published)

    with tempfile.TemporaryDirectory() as scratch:
        for name, lines in (("own", inputs.lines), ("excluded", inputs.excluded), ("chosen", preferred)):
            Path(scratch, f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
        command = ["pip", "compile", *inputs.arguments, f"{scratch}/own.txt", *_options(inputs, target)]
        command.append(f"--excludes={scratch}/excluded.txt")

        # Only the requirements format says what requires what, and only the pylock format lists the files.
        as_text = [f"--output-file={scratch}/chosen.txt", "--format=requirements.txt", "--emit-index-annotation"]
        listing = run(*command, *as_text, "--annotation-style=split")
        Path(scratch, "pins.txt").write_text("\n".join(re.findall(r"(?m)^[\w.-]+==\S+", listing)))
        as_lock = [f"--constraints={scratch}/pins.txt", "--format=pylock.toml"]
        entries = tomllib.loads(run(*command, *as_lock)).get("packages", [])

    comments = dict(_comments(listing))
    packages, requires, direct = [], dict[str, set[str]](), set[str]()
    for entry in entries:
        said = comments.get(entry["name"], [])
        index = next((each.removeprefix("from ") for each in said if each.startswith("from ")), None)
        package = pylock_file.package({"index": index, **entry}, target, folder, folder)
        packages.append(_with_allowed_files(package, inputs.in_files.hashes.get(package.name)))
        for parent in (each.removeprefix("via").strip() for each in said if not each.startswith("from ")):
            if re.fullmatch(r"\w[\w.-]*", parent):
                requires.setdefault(canonicalize_name(parent), set()).add(package.name)
            elif parent and not parent.startswith(("-c", "--override")):
                direct.add(package.name)

    local = {each.name for each in packages if each.folder}
    unpinned = _unpinned(packages, inputs)
    if not unpinned and not local:
        # A file that pins everything also lists the dependencies of what the project uses.
        direct -= {name for names in requires.values() for name in names} - {"torch", "triton"}
    direct |= local | {name for parent in local for name in requires.get(parent, ())}
    graph = {name: frozenset(names) for name, names in requires.items()}
    return Resolution(tuple(packages), graph, frozenset(direct), "", unpinned, inputs.excluded, inputs.digest)


def _published_metadata(folder: Path, error: str) -> dict[str, object] | None:
    """Return the requirements in the PKG-INFO of a source archive that uv could not build here.

    The setup.py of a package such as flash-attn needs torch and nvcc even to list its requirements.
    """
    failed = re.search(r"Failed to (?:download and )?build `([\w.-]+)==([^`]+)`", error)
    if not failed:
        return None
    name, version = failed.groups()
    cache = folder / uv.run(folder, "cache", "dir").strip()
    for index in ("pypi", "index/*"):
        for path in cache.glob(f"sdists-v*/{index}/{name}/{version}/*/src/PKG-INFO"):
            fields, _ = parse_email(path.read_bytes())
            if required := fields.get("requires_dist"):
                extras = fields.get("provides_extra", [])
                return {"name": name, "version": version, "requires-dist": required, "provides-extras": extras}
    return None


def _options(inputs: PipInputs, target: Target) -> list[str]:
    options = [f"--python={sys.executable}", f"--python-version={target.full_version}", "--no-header"]
    options.append(f"--python-platform={target.platform.machine}-{_MANYLINUX}")
    if inputs.in_files.has_option("--pre"):
        options.append("--prerelease=allow")
    # Such a file is written for pip, which takes the best version from any of its indexes.
    has_strategy = any(isinstance(each, dict) and "index-strategy" in each for each in inputs.declared)
    if inputs.in_files.has_option("--extra-index-url") and not has_strategy and "UV_INDEX_STRATEGY" not in os.environ:
        options.append("--index-strategy=unsafe-best-match")
    return options


def _comments(listing: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each named requirement of uv's output, with the comments below it."""
    for name, below in re.findall(r"(?m)^(\w[\w.-]*)(?:\[.*\])?(?:==| @ ).*\n((?:[ \t]+.*\n)*)", listing):
        yield canonicalize_name(name), re.findall(r"(?m)^\s+#\s+(.*)", below)


def _with_allowed_files(package: Package, allowed: set[str] | None) -> Package:
    """`uv pip compile` ignores `--hash`, with which a file promises that nothing else is installed."""
    if not allowed or not package.files:
        return package
    sdist = package.sdist if package.sdist and package.sdist.sha256 in allowed else None
    kept = replace(package, wheels=tuple(each for each in package.wheels if each.sha256 in allowed), sdist=sdist)
    if not kept.files:
        raise BadInput(
            f"No file of {package.name} {package.version} for this platform has a hash that the requirements allow.",
            "Check the package index, and then write the hashes again.",
        )
    return kept


def _unpinned(packages: Sequence[Package], inputs: PipInputs) -> tuple[str, ...]:
    texts = [*inputs.in_files.lines, *inputs.lines, *_strings(inputs.declared)]
    pinned = requirements_files.pinned_names(texts)
    moving = [each for each in packages if each.index is not None and each.name not in pinned]
    moving += [each for each in packages if each.git and not any(each.git.commit in text for text in texts)]
    return tuple(sorted(each.name for each in moving))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        # A setup script has its requirements among its other text.
        yield from re.findall(r"[\w.-]+==[\w.+*]+", value) if "\n" in value else ()
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
