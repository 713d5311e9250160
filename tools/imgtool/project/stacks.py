"""The built-in stacks. Each is locked on first use, against the user's own index, inside its pins and hashes."""

import contextlib
import difflib
import hashlib
import re
import tempfile
import tomllib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import tomli_w

from imgprobe.errors import BadInput, MachineLacks
from imgtool import resources
from imgtool.plan import packages
from imgtool.plan.make import PYTHON, Lock
from imgtool.plan.packages import File, Package
from imgtool.plan.platforms import Platform
from imgtool.project import indexes, uv
from imgtool.project.indexes import Access

DEFAULT = "megatron"


def find(name: str) -> Path:
    names = sorted(path.parent.name for path in resources.STACKS.glob("*/pyproject.toml"))
    if name not in names:
        close = "".join(f"Did you mean {each}? " for each in difflib.get_close_matches(name.lower(), names, n=1))
        raise BadInput(f"Unknown stack {name!r}.", f"{close}The stacks are {', '.join(names)}.")
    return resources.STACKS / name


def load(stack: Path, platform: Platform, access: Access) -> Lock:
    folder = _locked(stack, access)
    everything = _select(stack, folder, platform)
    needs = {
        package.name: _select(stack, folder, platform, f"--only-group=build-{package.name}")
        for package in everything
        if not package.wheels
    }
    sha256 = hashlib.sha256((folder / "uv.lock").read_bytes()).hexdigest()
    return Lock(sha256, everything, needs, installer(platform, access))


def installer(platform: Platform, access: Access) -> File:
    (package,) = _select(resources.INSTALLER, _locked(resources.INSTALLER, access), platform)
    return package.wheels[0]


def _pins(stack: Path) -> dict[str, set[str]]:
    """The allowed hashes for each `name==version`."""
    lines = (stack / "requirements.txt").read_text().replace("\\\n", " ").splitlines()
    return {line.split()[0]: set(re.findall(r"sha256:(\w+)", line)) for line in lines if line.strip()}


def _locked(stack: Path, access: Access) -> Path:
    """A folder with the stack's pyproject.toml and a uv.lock."""
    project = tomllib.loads((stack / "pyproject.toml").read_text())
    project.setdefault("tool", {}).setdefault("uv", {})["constraint-dependencies"] = list(_pins(stack))
    text = tomli_w.dumps(project)
    key = hashlib.sha256(f"{text}{indexes.fingerprint()}".encode()).hexdigest()[:16]
    folder = resources.cache_folder("locks", f"{stack.name}-{key}")
    if not (folder / "uv.lock").is_file():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "pyproject.toml").write_text(text)
            try:
                uv.lock(Path(scratch), {"SSL_CERT_FILE": str(access.ca_bundle)} if access.ca_bundle else {})
            except uv.UvFailed as error:
                raise MachineLacks(
                    f"uv could not lock {stack.name}: {access.redact(str(error))}",
                    "Check the network. Name a mirror in UV_DEFAULT_INDEX, and its authority with --ca-bundle.",
                ) from None
            # The lock comes last and whole, since another build may be looking for it.
            for name in ("pyproject.toml", "uv.lock"):
                Path(scratch, name).replace(folder / name)
    return folder


def _select(stack: Path, folder: Path, platform: Platform, *selection: str) -> tuple[Package, ...]:
    try:
        exported = uv.export(folder, "--no-emit-project", *selection)
        return tuple(_pinned(packages.read(exported, PYTHON, platform), _pins(stack)))
    except (uv.UvFailed, LookupError) as error:
        with contextlib.suppress(FileNotFoundError):
            (folder / "uv.lock").unlink()
        raise MachineLacks(
            f"The lock of {stack.name} cannot be used: {error}",
            "Run the command again to lock it afresh. If that fails too, use an index that has PyPI's own files.",
        ) from None


def _pinned(found: Iterable[Package], pins: dict[str, set[str]]) -> Iterable[Package]:
    """Keeps only the files whose hashes are committed, so that no index can put another in their place."""
    for package in found:
        allowed = pins.get(f"{package.name}=={package.version}", set())
        sdist = package.sdist if package.sdist and package.sdist.sha256 in allowed else None
        kept = replace(package, wheels=tuple(each for each in package.wheels if each.sha256 in allowed), sdist=sdist)
        if not kept.files or (package.wheels and not kept.wheels):
            raise LookupError(f"the index has no file of {package.name} {package.version} with a pinned hash.")
        yield kept
