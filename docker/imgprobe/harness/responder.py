"""The program that imgtool starts in a container or on a node. It answers the one request in its first argument."""

from __future__ import annotations

import sys

from imgprobe import arch, drivers, findings, waivers
from imgprobe.assembler import patch
from imgprobe.audit import contents
from imgprobe.audit.run import audit_image
from imgprobe.errors import ToolError, guarded
from imgprobe.findings import Finding
from imgprobe.harness.protocol import (
    AnyRequest,
    AuditRequest,
    ContentsRequest,
    EventWriter,
    PatchRequest,
    decode_request,
)
from imgprobe.harness.verification import verify_here
from imgprobe.simulation.execution import SimulationRequest, run_and_judge


def _answer(request: AnyRequest, events: EventWriter) -> list[Finding]:
    if isinstance(request, AuditRequest):
        driver = drivers.parse(request.driver) if request.driver else None
        found = audit_image("", request.image_config, arch.parse(request.arch).gpus, driver)
        return waivers.apply(found, waivers.stored())
    if isinstance(request, ContentsRequest):
        return [contents.read("").as_finding()]
    if isinstance(request, PatchRequest):
        return patch.patch((), arch.parse(request.arch).gpus, request.mode, None, True, request.spare)
    if isinstance(request, SimulationRequest):
        # Standard output belongs to the user's command.
        events.report_stream = sys.stderr
        return run_and_judge(request, watcher=events)
    return verify_here(request, events)


def _main() -> int:
    events = EventWriter()
    try:
        found = _answer(decode_request(sys.argv[1]), events)
    except ToolError as error:
        events.error(error)
        return error.status
    events.report(found)
    return 0 if findings.ok(found) else 1


if __name__ == "__main__":
    sys.exit(guarded(_main))
