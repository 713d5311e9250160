"""The built-in stacks and tools. Each is locked on first use, against the user's index, inside its pins and hashes."""

import copy
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import tomlkit

from imgprobe import files
from imgprobe.errors import BadInput, MachineLacks
from imgprobe.suggestions import did_you_mean
from imgtool import resources, store, uv
from imgtool.access import indexes, placeholders
from imgtool.access.indexes import Access
from imgtool.config import platforms, pyproject
from imgtool.config.platforms import Platform
from imgtool.locks import File, Graph, Package, Target, pylock
from imgtool.locks.uv_lock import Lockfile

DEFAULT = "megatron"
_CHECK_NETWORK = "Check the network. To use a mirror, set UV_DEFAULT_INDEX, and give its CA certificate to --ca-bundle."


class PinnedLockfile(Lockfile):
    """Offers only the files whose hashes are committed, so that no index can put another in their place."""

    def __init__(self, stack: Path, access: Access) -> None:
        self._pins = _pins(stack)
        super().__init__(pyproject.read(_locked(stack, list(self._pins), access)), access.redact)

    def select(self, selection: tuple[str, ...], target: Target) -> tuple[tuple[Package, ...], Graph]:
        packages, requires = super().select(selection, target)
        return tuple(map(self._pinned, packages)), requires

    def _pinned(self, package: Package) -> Package:
        allowed = self._pins.get(f"{package.name}=={package.version}", set())
        sdist = package.sdist if package.sdist and package.sdist.sha256 in allowed else None
        kept = replace(package, wheels=tuple(each for each in package.wheels if each.sha256 in allowed), sdist=sdist)
        if package.files and (not kept.files or (package.wheels and not kept.wheels)):
            self.path.unlink(missing_ok=True)
            raise MachineLacks(
                f"The package index has no file of {package.name} {package.version} with a pinned hash.",
                "Use an index that serves PyPI's own files, and their SHA-256 hashes.",
            )
        return kept


def find(name: str) -> Path:
    names = sorted(path.parent.name for path in resources.STACKS.glob("*/pyproject.toml"))
    if name not in names:
        close = did_you_mean(name.lower(), names)
        raise BadInput(f"Unknown stack {name!r}.", f"{close}The stacks are {', '.join(names)}.")
    return resources.STACKS / name


def tools(platform: Platform, access: Access) -> tuple[dict[Platform, File], File]:
    """Return uv's wheel for each platform, and the wheel of the spare ptxas for this one."""
    lock = PinnedLockfile(resources.INSTALLER, access)
    # Neither wheel depends on the Python, but the lock's markers do.
    wheels = {each: {p.name: p.wheels[0] for p in lock.select((), Target("3.13", each))[0]} for each in platforms.ALL}
    return {each: by_name["uv"] for each, by_name in wheels.items()}, wheels[platform]["nvidia-cuda-nvcc-cu12"]


def fetch_spare(target: Target, access: Access, folder: Path) -> Path:
    """Downloads the spare ptxas on this machine, for an image that may have no way to."""
    packages, _ = PinnedLockfile(resources.INSTALLER, access).select((), target)
    (folder / "pylock.toml").write_text(placeholders.expanded(pylock(each for each in packages if each.name != "uv")))
    (folder / "netrc").write_text(access.netrc(file.url for each in packages for file in each.wheels))
    system = f"--python-platform={target.platform.machine}-manylinux_2_28"
    command = ["pip", "install", "--python", sys.executable, system, "--target=.", "--preview-features=pylock"]
    try:
        uv.run(folder, *command, "-r", "pylock.toml", env={**trust(access), "NETRC": str(folder / "netrc")})
    except uv.UvFailed as error:
        raise MachineLacks(f"uv could not download ptxas: {access.redact(str(error))}", _CHECK_NETWORK) from None
    return next(folder.glob("nvidia/*/bin/ptxas"))


def trust(access: Access) -> dict[str, str]:
    return {"SSL_CERT_FILE": str(access.ca_bundle)} if access.ca_bundle else {}


def _pins(stack: Path) -> dict[str, set[str]]:
    """Return the allowed hashes for each `name==version`."""
    lines = (stack / "requirements.txt").read_text().replace("\\\n", " ").splitlines()
    return {line.split()[0]: set(re.findall(r"sha256:(\w+)", line)) for line in lines if line.strip()}


def _locked(stack: Path, pins: list[str], access: Access) -> Path:
    """Return a folder with the stack's pyproject.toml and a uv.lock."""
    project = copy.deepcopy(dict(pyproject.read(stack).tables))
    project.setdefault("tool", {}).setdefault("uv", {})["constraint-dependencies"] = pins
    text = tomlkit.dumps(project)
    folder = store.cache_folder("locks", f"{stack.name}-{store.digest([text, indexes.fingerprint()])[:16]}")
    if store.read(folder / "checksum") != _checksum(folder):
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            Path(scratch, "pyproject.toml").write_text(text)
            try:
                uv.run(Path(scratch), "lock", "--python", sys.executable, env=trust(access))
            except uv.UvFailed as error:
                raise MachineLacks(
                    f"uv could not lock the built-in {stack.name}: {access.redact(str(error))}",
                    _CHECK_NETWORK,
                ) from None
            locked = Path(scratch, "uv.lock")
            locked.write_bytes(indexes.without_logins(locked.read_bytes(), access.placeholders))
            Path(scratch, "checksum").write_text(_checksum(Path(scratch)))
            # The checksum comes last, since another build may be looking for the lock.
            for name in ("pyproject.toml", "uv.lock", "checksum"):
                files.write(folder / name, Path(scratch, name).read_bytes())
    return folder


def _checksum(folder: Path) -> str:
    return "".join(store.file_digest(folder / name) for name in (pyproject.NAME, "uv.lock")) or "none"
