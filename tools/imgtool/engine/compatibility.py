"""Every difference between versions of Docker and buildx that imgtool allows for."""

import contextlib
import functools
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from imgtool.engine import client


@functools.cache
def _help(*subcommand: str) -> str:
    """Distributions number buildx in their own ways, so its features are read from its help."""
    done = client.run("buildx", *subcommand, "--help")
    return "" if done.returncode else done.stdout


def has_bake() -> bool:
    return "--metadata-file" in _help("bake")


def bake_has_entitlements() -> bool:
    """From buildx 0.17, bake needs --allow. Before that, only a Compose file can give it a network."""
    return "--allow" in _help("bake")


def possible_image_ids(bake_metadata: Mapping[str, str]) -> list[str]:
    """The containerd image store knows an image by its manifest's digest, and the classic store by its config's."""
    keys = ("containerimage.digest", "containerimage.config.digest")
    return [bake_metadata[key] for key in keys if key in bake_metadata]


def has_containerd_store(info: Mapping[str, Any]) -> bool:
    return ["driver-type", "io.containerd.snapshotter.v1"] in (info.get("DriverStatus") or [])


def image_folder(info: Mapping[str, Any], containerd_config: Path = Path("/etc/containerd/config.toml")) -> str:
    """The containerd image store is in containerd's own folder, unless Docker started that containerd itself."""
    own = str(info["DockerRootDir"])
    address = (info.get("Containerd") or {}).get("Address", "")
    if not has_containerd_store(info) or "docker" in address or os.path.isdir(f"{own}/containerd/daemon"):
        return own
    folder = "/var/lib/containerd"
    with contextlib.suppress(OSError, ValueError):
        folder = tomllib.loads(containerd_config.read_text()).get("root", folder)
    return folder if os.path.isdir(folder) else own


def is_podman(version: Mapping[str, Any]) -> bool:
    return any("Podman" in component.get("Name", "") for component in version.get("Components") or ())


def cdi_folders(info: Mapping[str, Any], version: Mapping[str, Any]) -> Sequence[str]:
    return ("/etc/cdi", "/var/run/cdi") if is_podman(version) else info.get("CDISpecDirs") or ()


def cache_records(disk_usage: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """From API 1.52 they are in `BuildCacheUsage`, if `verbose` was asked for. 1.53 has no `BuildCache`."""
    return (disk_usage.get("BuildCacheUsage") or {}).get("Items") or disk_usage.get("BuildCache") or ()


def cache_record_parents(record: Mapping[str, Any]) -> Sequence[str]:
    """Before Docker 28, this key begins with a space."""
    return record.get("Parents") or record.get(" Parents") or ()
