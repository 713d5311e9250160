"""The `doctor` command."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from imgprobe import findings
from imgprobe.errors import MachineLacks
from imgprobe.findings import Finding
from imgprobe.report.summary import printable
from imgprobe.system import devices
from imgtool.check import host
from imgtool.ci import github
from imgtool.engine import builders, client, command, disk
from imgtool.locks import uv


def doctor(require_gpu: bool, as_json: bool) -> int:
    found: list[Finding] = []
    engine = None
    with _noting("engine", found), client.connect() as api:
        engine = host.Engine(client.keeps_compressed_layers(api), disk.room(api), tuple(_gpu_routes(api.info())))
        found += [host.version("engine", api.version()["Version"]), *host.engine(engine)]
    with _noting("buildx", found):
        builders.bake_help()
        found.append(host.version("buildx", _second_word(command.docker("buildx", "version").stdout)))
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


def _gpu_routes(info: Mapping[str, Any]) -> Iterator[str]:
    # `--gpus` needs only the toolkit's hook, whether or not a runtime is configured.
    if "nvidia" in (info.get("Runtimes") or ()) or shutil.which("nvidia-container-runtime-hook"):
        yield "NVIDIA's container runtime"
    for path in (each for folder in info.get("CDISpecDirs") or () for each in Path(folder).glob("*")):
        with contextlib.suppress(OSError):
            if re.search(rb"kind\W+nvidia\.com/gpu", path.read_bytes()):
                yield f"the CDI spec {path}"


def _line(finding: Finding) -> str:
    remedy = f"\n{'':19}Remedy: {finding.remedy}" if finding.status in ("fail", "warn") else ""
    return printable(f"{finding.status:4}  {finding.id.removeprefix('check.'):12} {finding.message}{remedy}")
