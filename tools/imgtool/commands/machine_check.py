"""Checks what this machine has for building and verifying."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from imgprobe import findings
from imgprobe.errors import MachineLacks
from imgprobe.findings import Finding
from imgprobe.report.summary import printable
from imgprobe.system import devices
from imgtool.ci import github
from imgtool.commands import host
from imgtool.engine import compatibility
from imgtool.engine.buildx import Buildx
from imgtool.engine.daemon import connect
from imgtool.uv import uv


def doctor(require_gpu: bool, as_json: bool) -> int:
    found: list[Finding] = []
    engine = None
    with _noting("engine", found), connect() as daemon:
        engine = host.Engine(daemon.keeps_compressed_layers(), daemon.free_space(), tuple(daemon.gpu_routes()))
        found += [host.version("engine", daemon.version()), *host.engine(engine)]
    with _noting("buildx", found):
        # conda-forge's buildx calls itself v0.0.0.
        said = _second_word(Buildx().version_line())
        found.append(host.version("buildx", said, compatibility.bake_has_entitlements()))
    found.append(host.version("uv", _second_word(uv.run(Path(), "--version"))))
    gpus = devices.detect()
    found += host.gpus([each.name for each in gpus.present], gpus.why_none, engine, require_gpu)

    github.publish("", found)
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
