"""`imgtool doctor`: checks what this machine has for building and verifying."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from imgprobe import findings
from imgprobe.errors import MachineLacks
from imgprobe.findings import Finding, Status
from imgprobe.report.summary import printable
from imgprobe.system import devices
from imgprobe.versions import Version, parse, show
from imgtool import ci, uv
from imgtool.commands import flags
from imgtool.engine import client, compatibility
from imgtool.engine.buildx import Buildx
from imgtool.engine.daemon import connect

# Docker 25 has BuildKit 0.12, the first that exports a cache as an image's manifest. buildx 0.12 shipped with it.
OLDEST = {"engine": (25, 0), "buildx": (0, 12), "podman": (5, 0), "uv": (0, 13, 15)}
_UPGRADES = {
    "engine": "Install Docker Engine from Docker's packages, or Debian 13's.",
    "buildx": "Install the package docker-buildx-plugin (Docker's) or docker-buildx (Debian 13's).",
    "podman": "Install a newer Podman, such as conda-forge's.",
    "uv": "Reinstall imgtool, which installs the uv that it needs.",
}
# Gigabytes for the built-in megatron stack, and for any build at all.
_ROOMY, _LEAST = 30, 2


def doctor(
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Fail unless containers get a GPU.")] = False,
    as_json: flags.Json = False,
    engine: flags.Engine = None,
    verbose: flags.Verbose = False,
) -> int:
    found: list[Finding] = []
    seen, is_podman = None, client.current().program == "podman"
    with _noting("engine", found), connect() as daemon:
        seen = Engine(daemon.keeps_compressed_layers(), daemon.free_space(), tuple(daemon.gpu_routes()))
        if is_podman:
            found += [
                judge_version("podman", daemon.version()),
                *_judge_podman(daemon.is_rootless()),
                _judge_disk(seen),
            ]
        else:
            found += [judge_version("engine", daemon.version()), *judge_engine(seen)]
    if not is_podman:
        with _noting("buildx", found):
            # conda-forge's buildx calls itself v0.0.0.
            said = _second_word(Buildx().version_line())
            found.append(judge_version("buildx", said, compatibility.bake_has_entitlements()))
    found.append(judge_version("uv", _second_word(uv.run(Path(), "--version"))))
    gpus = devices.detect()
    found += judge_gpus([each.name for each in gpus.present], gpus.why_none, seen, require_gpu)

    ci.publish("", found)
    print(findings.to_json(found) if as_json else "\n".join(map(_line, found)))
    return 0 if findings.ok(found) else MachineLacks.status


@contextlib.contextmanager
def _noting(name: str, found: list[Finding]) -> Iterator[None]:
    try:
        yield
    except MachineLacks as error:
        found.append(Finding(f"check.{name}", "fail", None, "read", name, error.cause, error.next_step))


def _second_word(text: str) -> str:
    return "".join(text.split()[1:2])


def _line(finding: Finding) -> str:
    remedy = f"\n{'':19}Remedy: {finding.remedy}" if finding.status in ("fail", "warn") else ""
    return printable(f"{finding.status:4}  {finding.id.removeprefix('check.'):12} {finding.message}{remedy}")


@dataclass(frozen=True)
class Engine:
    keeps_compressed_layers: bool
    room: tuple[str, int] | None
    """These are Docker's data folder and its free bytes, if this machine can see them."""
    gpu_routes: tuple[str, ...]
    """Docker can give a container a GPU in these ways."""


def _finding(name: str, status: Status, subject: str, message: str, remedy: str | None = None) -> Finding:
    return Finding(f"check.{name}", status, None, "read", subject, message, remedy)


def judge_version(name: str, said: str, has_later_features: bool = False) -> Finding:
    found: Version = parse(said.removeprefix("v"))
    if not any(found) and has_later_features:
        return _finding(name, "pass", name, f"It gives no version, and has options that {show(OLDEST[name])} lacks.")
    if not any(found):
        return _finding(
            name,
            "warn",
            name,
            f"Its version, {said!r}, is not a version number that imgtool can compare.",
            _UPGRADES[name],
        )
    if found < OLDEST[name]:
        return _finding(name, "fail", name, f"{said} is older than {show(OLDEST[name])}.", _UPGRADES[name])
    return _finding(name, "pass", name, f"Version {said}.")


def judge_engine(found: Engine) -> Iterator[Finding]:
    if found.keeps_compressed_layers:
        yield _finding("image-store", "pass", "engine", "Docker uses the containerd image store.")
    else:
        message = "Docker uses the classic image store, so it pushes gzip, attaches no provenance and writes no cache."
        remedy = 'Put {"features": {"containerd-snapshotter": true}} in daemon.json, and restart Docker.'
        yield _finding("image-store", "warn", "engine", message, remedy)
    yield _judge_disk(found)


def _judge_podman(is_rootless: bool) -> Iterator[Finding]:
    if is_rootless and len(client.run("unshare", "cat", "/proc/self/uid_map").stdout.splitlines()) < 2:
        message = "Podman has only your own user id, so apt cannot run in a build, and no image can be verified."
        yield _finding("user-ids", "fail", "podman", message, "Ask for a line in /etc/subuid and /etc/subgid.")
    if not client.current().has_init():
        message = "Podman has no catatonit, so a command in a container gets only the signals that it handles."
        yield _finding("init", "warn", "podman", message, "Install the package catatonit.")


def _judge_disk(found: Engine) -> Finding:
    if found.room is None:
        message = "Free space was not checked, because Docker's disk is on another machine or in a VM."
        return _finding("disk", "skip", "engine", message)
    if (free := found.room[1] / 10**9) >= _ROOMY:
        return _finding("disk", "pass", found.room[0], f"{free:.0f} GB is free.")
    message = f"{free:.1f} GB is free, and the megatron stack needs about {_ROOMY}."
    remedy = "Run `imgtool prune`, or give the engine a larger disk: Docker's data-root, or Podman's graphroot."
    return _finding("disk", "fail" if free < _LEAST else "warn", found.room[0], message, remedy)


def judge_gpus(names: list[str], why_none: str, found: Engine | None, required: bool) -> Iterator[Finding]:
    if names:
        yield _finding("gpu-driver", "pass", "GPU", f"The driver sees {', '.join(sorted(set(names)))}.")
    else:
        remedy = "On a GPU node, install NVIDIA's driver, and check that `nvidia-smi` runs."
        yield _finding("gpu-driver", "fail" if required else "skip", "GPU", f"No GPU is usable: {why_none}.", remedy)

    title = client.current().title
    if found and found.gpu_routes:
        yield _finding("gpu-runtime", "pass", "engine", f"{title} has {' and '.join(found.gpu_routes)}.")
    elif found:
        message = f"{title} has neither NVIDIA's container runtime nor a CDI spec, so containers get no GPU."
        remedy = "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker."
        if title == "Podman":
            remedy = "Install the NVIDIA Container Toolkit, and run `nvidia-ctk cdi generate -o /etc/cdi/nvidia.yaml`."
        yield _finding("gpu-runtime", "fail" if required or names else "skip", "engine", message, remedy)
