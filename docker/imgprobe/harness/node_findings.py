"""What the driver says of the node, and whether that driver suits each venv."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from imgprobe import drivers, known_errors, versions
from imgprobe.cuda_libraries import cuda_major
from imgprobe.findings import Finding
from imgprobe.gpus import Gpu
from imgprobe.system.devices import Devices
from imgprobe.system.venvs import Venv


def describe(devices: Devices) -> Finding:
    if not devices.present:
        if known := known_errors.recognise(devices.why_none):
            message = f"No GPU can be used: {devices.why_none}. {known.cause}"
            return Finding(
                "node.gpus", "warn", None, "read", "node", message, known.remedy, {"known_error": known.name}
            )
        return Finding("node.gpus", "skip", None, "read", "node", f"There is no GPU: {devices.why_none}.")
    states = {True: "MIG on", False: "MIG off", None: "MIG unknown"}
    kinds = Counter(f"{device.name} ({device.arch}, {states[device.mig]})" for device in devices.present)
    summary = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    gpus = [{"name": d.name, "arch": d.arch, "selector": d.selector, "mig": d.mig} for d in devices.present]
    evidence = {"summary": summary, "gpus": gpus, "driver": devices.driver or None, "cuda": devices.cuda or None}
    message = f"{summary}, with driver {devices.driver or 'of unknown version'}."
    if any(device.mig for device in devices.present):
        remedy = "NCCL cannot join MIG instances, so nothing runs across GPUs. To accept the node, turn MIG off."
        return Finding("node.gpus", "warn", None, "read", "node", message, remedy, evidence)
    return Finding("node.gpus", "pass", None, "read", "node", message, None, evidence)


def judge_driver(devices: Devices, venvs: Sequence[Venv], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    driver, offered = versions.parse(devices.driver), versions.parse(devices.cuda)
    for venv in venvs:
        if not (major := cuda_major(venv.packages)):
            continue
        for gpu in gpus:
            if not driver:
                yield Finding("node.driver", "skip", gpu.arch, "read", venv.root, "The driver's version is unknown.")
                continue
            status, message, remedy = drivers.judge(major, gpu, driver)
            if status == "fail" and offered >= (major,) and drivers.judge(0, gpu, driver)[0] != "fail":
                status, message = "warn", f"{message} A compatibility package offers CUDA {devices.cuda} in its place."
            evidence = {"driver": devices.driver, "cuda": major}
            yield Finding("node.driver", status, gpu.arch, "read", venv.root, message, remedy, evidence)
