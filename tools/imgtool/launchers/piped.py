"""Starts imgprobe through a launcher. Its code goes in on standard input, so no file system need be shared."""

import contextlib
import io
import os
import re
import signal
import subprocess
import tempfile
import zipfile
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO

from imgprobe.audit.tree import SCRATCH_PREFIX
from imgprobe.errors import MachineLacks
from imgprobe.findings import Finding
from imgprobe.harness.protocol import EventReader
from imgprobe.harness.verification import Request
from imgprobe.masking import mask
from imgprobe.report.progress import Watcher
from imgprobe.report.summary import printable
from imgprobe.system import child
from imgtool import process, resources
from imgtool.engine import containers
from imgtool.launchers import bootstrap

_UNPACK = f"""
import io, os, runpy, sys, tempfile, zipfile
parent = next(filter(lambda path: os.access(path, os.W_OK), [os.getenv("TMPDIR", "/tmp"), "/tmp"]), "/dev/shm")
with tempfile.TemporaryDirectory(prefix="{SCRATCH_PREFIX}", dir=parent) as folder:
    zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read())).extractall(folder)
    sys.path.insert(0, folder)
    runpy.run_module("{bootstrap.RESPONDER}", run_name="__main__")
"""
_GRACE = 30
_ZSTD_REFUSED = re.compile(r"does not look like a tar archive|blob is not correct mediatype|tar\+zstd")
_ZSTD_REMEDY = (
    "enroot before 4.0 and Apptainer before 1.4 cannot import zstd layers. Build with --compression gzip, or give this "
    "command a file from `imgtool export`. For enroot, ENROOT_GZIP_PROGRAM=zstd also works."
)

# `srun --label` begins each line like this.
_LABEL = re.compile(r" *(\d+): ")


@dataclass(frozen=True)
class CommandPrefix:
    """The start of a command line, which runs the rest of it somewhere else."""

    words: list[str]
    remedy: str
    """What to tell the user if it starts nothing."""
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None


def run(prefix: CommandPrefix, request: Request, watcher: Watcher) -> list[Finding]:
    program = prefix.words[0]
    inner = bootstrap.request_command(_UNPACK, request, [f"{venv}/bin/python" for venv in request.venvs])
    events = NodeEvents(watcher, request.nodes)
    said: deque[str] = deque(maxlen=50)
    with _archive() as source, tempfile.TemporaryFile() as stdout, contextlib.ExitStack() as stack:
        launcher = process.start(
            *prefix.words,
            *inner,
            remedy="Run this where the cluster has it, or load its module.",
            cwd=prefix.folder,
            env=prefix.env,
            stdin=source,
            stdout=stdout,
            stderr=subprocess.PIPE,
            # srun takes one Ctrl-C as a request for its status, so it gets a SIGTERM from here instead.
            start_new_session=True,
        )
        try:
            stack.enter_context(containers.if_killed(os.kill, launcher.pid, signal.SIGTERM))
            for raw in launcher.stderr or ():
                line = raw.decode(errors="replace").rstrip("\r\n")
                if not events.receive(line):
                    line = printable(mask(line, os.environ))
                    said.append(line)
                    watcher.log("launcher.log", line + "\n")
                    # These tell the user that the job is queued, or that an image is being fetched.
                    if line.startswith(("srun: job", "pyxis: import", "INFO:")):
                        watcher.line(line)
            status = launcher.wait()
        finally:
            _stop(launcher)
        stdout.seek(0)
        for line in stdout.read().decode(errors="replace").splitlines():
            events.receive(line)
    subject = request.image or ", ".join(request.venvs)
    reports = [found for each in events.readers if (found := bootstrap.findings_of(each, subject, b"")) is not None]
    if len(reports) < request.nodes:
        remedy = _ZSTD_REMEDY if any(map(_ZSTD_REFUSED.search, said)) else prefix.remedy
        lacking = f"reports from only {len(reports)} nodes" if reports else "no report"
        raise MachineLacks(f"{program} ended with {child.ending(status)} and {lacking}: {_cause(said)}", remedy)
    return joined_reports(reports)


def _cause(said: Sequence[str]) -> str:
    lines = [line for line in said if line.strip() and not line.startswith(("INFO:", "WARNING:"))]
    return "\n  | ".join(["", *lines[-6:]]) if lines else "it printed nothing."


def _archive() -> IO[bytes]:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in resources.probe_sources().items():
            archive.writestr(name, content)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(packed.getvalue())
    file.seek(0)
    return file


def _stop(launcher: subprocess.Popen[bytes]) -> None:
    launcher.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.communicate(timeout=_GRACE)
    launcher.kill()
    launcher.wait()


class _OtherNode(Watcher):
    def __init__(self, watcher: Watcher, index: int) -> None:
        self._watcher, self._index = watcher, index

    def log(self, name: str, text: str) -> None:
        self._watcher.log(_log_name(name, self._index), text)


class NodeEvents:
    def __init__(self, watcher: Watcher, count: int) -> None:
        others = (_OtherNode(watcher, index) for index in range(1, count))
        self.readers = [EventReader(each) for each in (watcher, *others)]

    def receive(self, line: str) -> bool:
        label = _LABEL.match(line)
        index = int(label[1]) if label else 0
        return self.readers[index if index < len(self.readers) else 0].receive(line)


def joined_reports(reports: Sequence[Sequence[Finding]]) -> list[Finding]:
    """The first node's report is whole. Each other adds its own GPUs, and whatever went otherwise there."""
    first, *others = reports
    known = {(each.id, each.arch, each.subject, each.status) for each in first}
    found = list(first)
    for index, report in enumerate(others, 1):
        for each in report:
            is_new = (each.id, each.arch, each.subject, each.status) not in known
            if is_new or each.status == "fail" or each.id in ("node.gpus", "node.compute"):
                evidence = {**each.evidence, "node": index}
                if each.details.log_name:
                    evidence["log_name"] = _log_name(each.details.log_name, index)
                found.append(replace(each, subject=f"{each.subject} on node {index}", evidence=evidence))
    return found


def _log_name(name: str, index: int) -> str:
    return f"node{index}-{name}"
