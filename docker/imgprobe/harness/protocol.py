"""How imgtool talks to the imgprobe that it starts in a container or on a node: a JSON request in, JSON events out.

imgtool always brings its own imgprobe, so both ends are of one release. The events are:

    {"event": "status", "text": ...}                                what a step is doing now
    {"event": "step", "finding": ...}                               a step has ended
    {"event": "log", "name": ..., "text": ...}                      more of a log
    {"event": "error", "kind": ..., "cause": ..., "next_step": ...} the request could not be carried out
    {"event": "report", "findings": [...]}                          the result
    {"event": "no-python"}                                          the shell found no Python to start imgprobe with

An event travels as one or more marked lines, because srun cuts lines at 1024 bytes, and because an image's start-up
hooks and a cluster's epilogue print to the same streams.
"""

from __future__ import annotations

import base64
import json
import os
import re
import sys
import threading
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TextIO

from imgprobe import declarations
from imgprobe.assembler.selection import Mode
from imgprobe.audit.run import ImageConfig
from imgprobe.errors import BadInput, MachineLacks, ToolError
from imgprobe.findings import Finding
from imgprobe.harness.reuse import Changeable
from imgprobe.harness.verification import Request
from imgprobe.masking import mask
from imgprobe.report.destination import SNAPSHOT_NAME
from imgprobe.report.progress import Watcher
from imgprobe.simulation.execution import SimulationRequest
from imgprobe.stored_commands import StoredCommand

_PART_SIZE = 900
_MARKED_LINE = re.compile(r"imgprobe-event (\d+)/(\d+) (.*);$")
_LOG_NAME = re.compile(r"[\w-]{1,200}\.log")
_ERROR_KINDS = {"bad-input": BadInput, "machine-lacks": MachineLacks, "failed": ToolError}


@dataclass(frozen=True)
class AuditRequest:
    """Asks for an audit of the whole image."""

    arch: str
    image_config: ImageConfig
    driver: str | None = None


@dataclass(frozen=True)
class PatchRequest:
    """Asks for every Triton in the image to be given a ptxas that suits the targets."""

    arch: str
    mode: Mode
    spare: str | None = None
    """The path of a ptxas to use if the image has no suitable one."""


@dataclass(frozen=True)
class ContentsRequest:
    """Asks for a list of the image's packages."""


AnyRequest = Request | AuditRequest | ContentsRequest | PatchRequest | SimulationRequest


def encode_request(request: AnyRequest) -> str:
    commands = {
        Request: "verify",
        AuditRequest: "audit",
        ContentsRequest: "contents",
        PatchRequest: "patch",
        SimulationRequest: "simulate",
    }
    return json.dumps({"command": commands[type(request)], **asdict(request)})


def decode_request(text: str) -> AnyRequest:
    data = json.loads(text)
    command = data.pop("command")
    if command == "audit":
        return AuditRequest(**{**data, "image_config": ImageConfig(**data["image_config"])})
    if command == "contents":
        return ContentsRequest()
    if command == "patch":
        return PatchRequest(**data)
    if command == "simulate":
        return SimulationRequest(**data)
    data["commands"] = [StoredCommand(**_with_tuples(each)) for each in data["commands"]]
    data["declarations"] = declarations.parse(json.dumps(data["declarations"]))
    data["changeable"] = data["changeable"] and Changeable(**data["changeable"])
    return Request(**_with_tuples(data))


def _with_tuples(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}


def event_lines(event: str, **content: object) -> list[str]:
    # json.dumps writes only ASCII, so a character is a byte.
    text = json.dumps({"event": event, **content})
    parts = [text[start : start + _PART_SIZE] for start in range(0, len(text), _PART_SIZE)]
    return [f"imgprobe-event {number}/{len(parts)} {part};" for number, part in enumerate(parts, 1)]


class EventWriter(Watcher):
    """The end in the image. The report goes to standard output, and all other events to standard error."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.report_stream = sys.stdout

    def status(self, text: str) -> None:
        self._send(sys.stderr, "status", text=text[:200])

    def finding(self, finding: Finding) -> None:
        # The whole evidence follows in the report. Progress shows only the losses.
        shown = {key: value for key, value in finding.evidence.items() if key == "losses"}
        self._send(sys.stderr, "step", finding=asdict(replace(finding, evidence=shown)))

    def log(self, name: str, text: str) -> None:
        self._send(sys.stderr, "log", name=name, text=text)

    def snapshot(self, name: str, content: bytes) -> None:
        self._send(sys.stderr, "snapshot", name=name, data=base64.b64encode(zlib.compress(content)).decode())

    def error(self, error: ToolError) -> None:
        kind = next(name for name, error_type in _ERROR_KINDS.items() if isinstance(error, error_type))
        self._send(sys.stderr, "error", kind=kind, cause=error.cause, next_step=error.next_step)

    def report(self, findings: Sequence[Finding]) -> None:
        self._send(self.report_stream, "report", findings=[asdict(finding) for finding in findings])

    def _send(self, stream: TextIO, event: str, **content: object) -> None:
        with self._lock:
            for line in event_lines(event, **content):
                stream.write(line + "\n")
                stream.flush()


class EventReader:
    """The end on the host. It passes progress and logs to a watcher, and keeps the result."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._parts: list[str] = []
        self._error: ToolError | None = None
        self._findings: list[Finding] | None = None
        self.found_no_python = False

    def receive(self, line: str) -> bool:
        """Returns whether the line was part of an event. An event that lost a part on the way is dropped."""
        match = _MARKED_LINE.search(line.rstrip())
        if not match:
            return False
        number, count = int(match[1]), int(match[2])
        if number == 1:
            self._parts = []
        self._parts.append(match[3])
        if number == count == len(self._parts):
            try:
                self._handle(json.loads("".join(self._parts)))
            except (ValueError, KeyError, TypeError, zlib.error):
                return False
        return True

    def result(self) -> list[Finding] | None:
        """Returns the report, or None if none came. If imgprobe sent an error, it is raised here."""
        if self._error:
            raise self._error
        return self._findings

    def _handle(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "status":
                self._watcher.status(event["text"])
            case "step":
                self._watcher.finding(Finding(**event["finding"]))
            case "log":
                # The name becomes a file on the host.
                if not _LOG_NAME.fullmatch(event["name"]):
                    raise ValueError("not the name of a log")
                self._watcher.log(event["name"], event["text"])
            case "snapshot":
                if not SNAPSHOT_NAME.fullmatch(event["name"]):
                    raise ValueError("not the name of a snapshot")
                self._watcher.snapshot(event["name"], zlib.decompress(base64.b64decode(event["data"])))
            case "error":
                cause, next_step = mask(event["cause"], os.environ), mask(event["next_step"], os.environ)
                self._error = _ERROR_KINDS[event["kind"]](cause, next_step)
            case "report":
                self._findings = [Finding(**each) for each in event["findings"]]
            case "no-python":
                self.found_no_python = True
