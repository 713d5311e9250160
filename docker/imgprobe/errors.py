"""Expected errors: a cause, a next step and an exit status."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable

from imgprobe.masking import mask

INTERRUPTED = 130


class ToolError(Exception):
    """The work was tried and failed."""

    status = 1

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(f"{cause} {next_step}")
        self.cause = cause
        self.next_step = next_step


class BadInput(ToolError):
    status = 2


class MachineLacks(ToolError):
    """The machine lacks something that is needed, such as Docker, disk space or a GPU."""

    status = 3


def guarded(command: Callable[[], int]) -> int:
    """The one error boundary: run a command, and turn what is expected into a message and a status."""
    # A CI runner cancels with SIGTERM and a closed terminal sends SIGHUP. Both deserve Ctrl-C's clean-up.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup is obeyed
            signal.signal(number, signal.default_int_handler)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    try:
        return _with_output(command)
    except ToolError as error:
        print(mask(f"error: {error.cause}\n  {error.next_step}"), file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


def _with_output(command: Callable[[], int]) -> int:
    """Run the command and flush what it printed, since Python would report a failure to do so only as it exits."""
    closed = BadInput("Standard output is closed.", "Send it to a file, or to /dev/null if you do not need it.")
    if sys.stdout is None:
        raise closed
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise closed from None
    return status
