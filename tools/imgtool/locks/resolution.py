"""The packages of one venv of a project that has no uv.lock, and how uv is asked for them."""

import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.metadata import parse_email
from packaging.utils import canonicalize_name

from imgtool import uv
from imgtool.access.indexes import Access
from imgtool.config.pyproject import Pyproject
from imgtool.locks import Package, Resolution, Target, hashes, pip_inputs, pylock_file, stacks, uv_lock
from imgtool.locks.pip_inputs import PipInputs
from imgtool.uv import working_copy

# This is the newest glibc that uv has a name for. The build picks among the wheels by the image's own.
_MANYLINUX = "manylinux_2_40"


def resolve(
    root: Pyproject, inputs: PipInputs, target: Target, access: Access, preferred: Sequence[str] = ()
) -> Resolution:
    """Ask uv for the packages, keeping to the `preferred` pins where it can. Raises UvFailed."""
    folder, metadata = root.folder.resolve(), list[dict[str, object]]()

    def run(*arguments: str) -> str:
        while True:
            try:
                return uv.run_in_copy(copy, *arguments, env=stacks.trust(access))
            except uv.UvFailed as error:
                published = _published_metadata(folder, str(error))
                if not published or published in metadata:
                    raise
                metadata.append(published)
                copy.replace(root.settings_file, root.settings_with("dependency-metadata", metadata))

    built = [each.folder for each in inputs.packages]
    with tempfile.TemporaryDirectory() as scratch, working_copy.of(folder, built) as copy:
        for name, lines in (("own", inputs.lines), ("excluded", inputs.excluded), ("chosen", preferred)):
            Path(scratch, f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
        command = ["pip", "compile", *inputs.arguments, f"{scratch}/own.txt", *_options(inputs, target)]
        command.append(f"--excludes={scratch}/excluded.txt")

        # Only the requirements format says what requires what, and only the pylock format lists the files.
        as_text = [f"--output-file={scratch}/chosen.txt", "--format=requirements.txt", "--emit-index-annotation"]
        listing = run(*command, *as_text, "--annotation-style=split")
        for name, address in re.findall(r"(?m)^([\w.-]+)\S* @ (git\+\S+)", listing):
            uv_lock.require_supported_git(name, address, can_fetch_lfs=False)
        Path(scratch, "pins.txt").write_text("\n".join(re.findall(r"(?m)^[\w.-]+==\S+", listing)))
        as_lock = [f"--constraints={scratch}/pins.txt", "--format=pylock.toml"]
        entries = tomllib.loads(run(*command, *as_lock)).get("packages", [])

    comments, allowed = dict(_comments(listing)), inputs.in_files.hashes
    packages, requires, direct = [], dict[str, set[str]](), set[str]()
    for entry in entries:
        said = comments.get(entry["name"], [])
        index = next((each.removeprefix("from ") for each in said if each.startswith("from ")), None)
        package = pylock_file.package({"index": index, **entry}, target, folder, folder)
        package = package.with_addresses(access.placeholders.conceal)
        promised = {
            each for key in (package.name, *(file.name for file in package.files)) for each in allowed.get(key, ())
        }
        packages.append(hashes.completed(hashes.only_allowed(package, promised, access), access))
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
    digests = {"inputs-sha256": inputs.digest, "indirect-inputs-sha256": inputs.indirect_digest}
    return Resolution(tuple(packages), graph, frozenset(direct), "", unpinned, inputs.excluded, digests=digests)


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
    return options


def _comments(listing: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each named requirement of uv's output, with the comments below it."""
    for name, below in re.findall(r"(?m)^(\w[\w.-]*)(?:\[.*\])?(?:==| @ ).*\n((?:[ \t]+.*\n)*)", listing):
        yield canonicalize_name(name), re.findall(r"(?m)^\s+#\s+(.*)", below)


def _unpinned(packages: Sequence[Package], inputs: PipInputs) -> tuple[str, ...]:
    texts = [*inputs.in_files.lines, *inputs.lines, *_strings(inputs.declared)]
    pinned = pip_inputs.pinned_names(texts)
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
