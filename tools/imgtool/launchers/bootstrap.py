"""The shell command that starts imgtool's own copy of imgprobe in any image that has a Python."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from imgprobe.findings import Finding
from imgprobe.harness import protocol
from imgprobe.harness.verification import Request

RESPONDER = "imgprobe.harness.responder"
_PYTHONS = (
    "/opt/imgtool/python python3 python /usr/bin/python3 /opt/*/bin/python /opt/*/*/bin/python /*/.venv/bin/python"
)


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
