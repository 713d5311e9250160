"""Runs the quicker probes in an image for another CPU, where Docker can emulate it."""

from collections.abc import Callable
from dataclasses import replace

from imgprobe.findings import Finding
from imgprobe.harness.verification import Request
from imgtool.engine.daemon import ContainerRefused, Daemon, Image
from imgtool.launchers.container import STRICT, verify_image

_SLOWDOWN = 4


def is_available(daemon: Daemon, image: Image) -> bool:
    try:
        environment = {"NVIDIA_VISIBLE_DEVICES": "void"}
        status, _ = daemon.run(image, ["/bin/sh", "-c", ":"], lambda line: None, environment=environment)
    except ContainerRefused:
        return False
    return status == 0


def probes(has_triton: bool) -> tuple[str, ...]:
    """The others compile C++ or train a model, which takes an emulator too long."""
    return ("imports", "triton") if has_triton else ("imports",)


def verify(daemon: Daemon, image: Image, request: Request, note: Callable[[str], None]) -> list[Finding]:
    found = verify_image(daemon, image, replace(request, timeout=request.timeout * _SLOWDOWN), STRICT, note)
    message = f"The probes {', '.join(request.probes)} ran under emulation of {image.machine}, and not on such a CPU."
    return [Finding("check.emulation", "pass", None, "read", image.id, message), *map(_allowing_for_emulator, found)]


def _allowing_for_emulator(finding: Finding) -> Finding:
    finding = replace(finding, evidence={**finding.evidence, "emulated": True})
    if finding.status != "fail" or not finding.details.ended_early:
        return finding
    message = f"{finding.message.rstrip('.')}. That may be the emulator's doing."
    return replace(finding, status="warn", message=message, remedy="Run `imgtool verify` on a machine with that CPU.")
