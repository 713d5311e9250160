"""Starts imgtool's own copy of imgprobe in any image that has a Python, and says what did not run if none starts."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from imgprobe import probe_list
from imgprobe.findings import Finding
from imgprobe.harness import protocol
from imgprobe.harness.verification import Request

RESPONDER = "imgprobe.harness.responder"
_PYTHONS = (
    "/opt/imgtool/python python3 python /usr/bin/python3 /opt/*/bin/python /opt/*/*/bin/python /*/.venv/bin/python"
)

_NO_PYTHON = "imports.python"


def in_any_python(code: str, arguments: Sequence[str], otherwise: str, first: Sequence[str] = ()) -> list[str]:
    """Returns a command that runs the code in the first Python of 3.10 or later, or prints `otherwise` and fails."""
    script = (
        # NVIDIA's images set up forward compatibility in a file that only bash reads.
        'start() { if [ -n "$BASH_ENV" ] && command -v bash >/dev/null; then exec bash -c \'exec "$@"\' bash "$@"; fi;'
        ' exec "$@"; }; '
        f"for python in {shlex.join(first)} {_PYTHONS}; do"
        ' "$python" -I -B -c "import sys; sys.exit(sys.version_info < (3, 10))" </dev/null 2>/dev/null'
        f' && start "$python" -I -B -c "$@"; done; echo {shlex.quote(otherwise)} >&2; exit 127'
    )
    return ["/bin/sh", "-c", script, "sh", code, *arguments]


def request_command(code: str, request: protocol.AnyRequest, first: Sequence[str] = ()) -> list[str]:
    """Returns the command that sends a request. `code` must run the module `RESPONDER`."""
    if isinstance(request, Request):
        # The project's folder is a path on this machine. The launcher decides where imgprobe starts.
        request = replace(request, folder=".")
    (no_python,) = protocol.event_lines("no-python")
    return in_any_python(code, [protocol.encode_request(request)], no_python, first)


def findings_of(events: protocol.EventReader, subject: str, stdout: bytes) -> list[Finding] | None:
    """Returns the report of a command that has ended, or None if it sent none. An error that it sent is raised."""
    for line in stdout.decode(errors="replace").splitlines():
        events.receive(line)
    if events.found_no_python:
        return [no_python(subject, "It has no Python of 3.10 or later that this user can run.")]
    return events.result()


def no_python(subject: str, message: str) -> Finding:
    remedy = "The probes need /bin/sh, and Python 3.10 or later on PATH."
    return Finding("imports.python", "fail", None, "read", subject, message, remedy)


def probes_ran(found: Sequence[Finding], venvs: Sequence[str] = ()) -> bool:
    """Return whether anything was probed. `venvs` are the image's own, and a probe of another Python does not count."""
    broken = {finding.subject for finding in found if finding.id == _NO_PYTHON}
    if not broken:
        return True
    if venvs and broken >= set(venvs):
        return False
    return any(finding.level != "read" and finding.probe != probe_list.COMMANDS.name for finding in found)


def with_skips(found: Sequence[Finding], chosen: Sequence[str] = ()) -> list[Finding]:
    """Add a skip for each probe that did not run in a Python that is broken."""
    skips = []
    for broken in (finding for finding in found if finding.id == _NO_PYTHON):
        for probe in probe_list.select(chosen):
            needs_no_venv = probe in (probe_list.AUDIT, probe_list.COMMANDS)
            if needs_no_venv and any(finding.probe == probe.name for finding in found):
                continue
            message = f"The probe {probe.name} did not run, because Python does not start."
            skips.append(Finding(f"{probe.name}.start", "skip", None, "read", broken.subject, message))
    return [*found, *skips]
