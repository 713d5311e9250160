"""Judges a failure that no fault of the GPU explains. The simulator is blamed only for what it could have caused."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from imgprobe import known_errors
from imgprobe.findings import Status
from imgprobe.simulation import text
from imgprobe.simulation.activity import STATIC_RUNTIME, Doubt, NotSimulated, Summary, Uncaught
from imgprobe.system import child

CONFIRM = "Run it on a real GPU to find out."
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGKILL)
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_STATUS_OF_TIMEOUT = 124
# This is how torchrun and torch.multiprocessing report a rank's signal.
_CRASHED_RANK = re.compile(r"(?s)(?:ChildFailedError|ProcessExitedException).*\b(SIG(?:SEGV|BUS|ILL|FPE|ABRT|KILL))\b")
_FAILED_COMPILE = re.compile(
    r"Compil\w+Error|PTXASError|Error building extension|NVRTC_ERROR_COMPILATION|nvrtc: error|[Nn]inja build failed"
)
_MISSING_NAME = re.compile(r"\b(ModuleNotFound|Import|Attribute|Name)Error: ")
_OF_THE_SIMULATOR = re.compile(r"nvidia-smi|/dev/nvidia|/proc/driver/nvidia|/simulator/\S+: undefined symbol: \w+")
# These are the libraries' words for the error that a call which is not simulated returns.
_NOT_SUPPORTED = re.compile(r"operation not supported|(ERROR|STATUS)_NOT_SUPPORTED|Error_?NotSupported")
# A statically linked runtime that could not start says so in these words.
_NO_RUNTIME = re.compile(
    r"(?i)cuda\w*[ _]?(error|exception)|driver version is insufficient|cu(fft|solver|sparse|pti)|\bno (cuda|gpu)"
    r"|(unknown|initialize) backend|(cuda|gpu)s? (is |are )?(not |un)(available|found)"
)
_TOO_FEW_GPUS = re.compile(r"invalid device (ordinal|id)|Duplicate GPU detected", re.IGNORECASE)
_LONGEST_MESSAGE = 400


def first_exception(summary: Summary, caught: str = "") -> Uncaught | None:
    """Give the exception from which the others followed. `caught` is the text of one that the caller saw."""
    ended = [each for each in summary.exceptions if not each.survived]
    handled = [each for each in summary.handled if not each.survived]
    if not ended:
        if caught:
            return Uncaught(caught, "", None, _latest_doubt(summary))
        return handled[-1] if handled else None
    # A pool of processes, or Ray, raises again in one process what was raised in another.
    for original in summary.handled:
        if original.text.partition(" It followed ")[0].strip() in ended[0].text:
            return original if original.text != ended[0].text else ended[0]
    if ended[0].is_exit and handled:
        return replace(handled[-1], cause=handled[-1].cause or ended[0].cause)
    return ended[0]


def judge(summary: Summary, status: int, exception: Uncaught | None, last_line: str) -> tuple[Status, str, str]:
    said = child.without_colours(exception.text if exception and not exception.is_exit else last_line)
    crashed_rank = _CRASHED_RANK.search(said)
    crash = next((each.name for each in _CRASHES if status in (-each, 128 + each)), crashed_rank and crashed_rank[1])
    static = [entry for entry in summary.not_simulated if entry.call == STATIC_RUNTIME]
    # A process may crash as it exits, and that does not excuse the missing module that made it exit.
    if crash and not (exception in summary.exceptions and _is_missing_name(said)):
        message = f"The command was ended by {crash}, which the simulator itself may have caused."
        if static:
            message += f" {text.describe_doubt(_doubt_of(static[-1]))}"
        return "warn", message, CONFIRM
    if status == _STATUS_OF_TIMEOUT or any(status in (-each, 128 + each) for each in _STOPS):
        message = "The command was stopped before its end, as by a time limit. Nothing had failed until then."
        return "warn", message, "Give it more time, or end it after a few optimizer steps, as with `--steps 2`."
    message = _describe(status, exception, said)
    if _FAILED_COMPILE.search(said):
        return "fail", *_of_compile(summary, message, said)
    # Thrust says the same when its statically linked runtime could not start.
    if _TOO_FEW_GPUS.search(said) and not (static and "cudaErrorInvalidDevice" in said):
        remedy = "Give the number of GPUs to simulate, with --gpus for `run` or --ranks for `verify`."
        return "warn", f"{message} It may need more than the {summary.count} GPU(s) that were simulated.", remedy
    if cause := _cause(summary, exception, said):
        return "warn", f"{message} {text.describe_doubt(cause)}", CONFIRM
    if known := known_errors.of_build(said) or known_errors.recognise(said):
        return "fail", f"{message} {known.cause}", known.remedy
    return (
        "fail",
        message,
        "Fix that error. Nothing that the simulator did explains it, so expect it on a real GPU too.",
    )


def _is_missing_name(said: str) -> bool:
    return bool(_MISSING_NAME.search(said.partition(" It followed ")[0]))


def _describe(status: int, exception: Uncaught | None, said: str) -> str:
    place = text.describe_place(exception.python_line, exception.rank) if exception else ""
    if exception and not exception.is_exit:
        return f"The command failed with {_shorten(said).rstrip('.')}. {place}".rstrip()
    printed = f" It last printed: {said.rstrip('.')}." if said else ""
    return f"The command exited with status {status}.{printed} {place}".rstrip()


def _shorten(said: str) -> str:
    """A compiler's complaint is usually far into a long message."""
    flat = " | ".join(said.splitlines())
    if len(flat) <= _LONGEST_MESSAGE:
        return flat
    start, complaint = flat[: _LONGEST_MESSAGE // 2], child.complaint(said)
    return f"{start} ... {complaint if complaint not in start else flat[-_LONGEST_MESSAGE // 2 :]}"


def _of_compile(summary: Summary, message: str, said: str) -> tuple[str, str]:
    complaint = child.complaint(summary.compiler_output) or child.complaint(said)
    if complaint not in message:
        message += f" The compiler said: {complaint}"
    if known := known_errors.of_build(f"{complaint}\n{said}"):
        return f"{message} {known.cause}", known.remedy
    if re.search(r"\b(sm|compute)_\d|gpu.(name|arch)", complaint or said):
        return message, f"Use a release of that package, and a CUDA toolkit, that support {summary.gpu.sm}."
    return message, "Fix the compiler's error. It does not depend on the simulator, so expect it on a real GPU too."


def _cause(summary: Summary, exception: Uncaught | None, said: str) -> Doubt | None:
    if missing := _OF_THE_SIMULATOR.search(said):
        return Doubt("call", missing[0].rpartition(" ")[2], "")
    if _is_missing_name(said):
        return None
    if exception and exception.cause:
        return exception.cause
    for entry in reversed(summary.not_simulated):
        doubts = [doubt for doubt in summary.doubts if doubt.call == entry.call]
        # Python did not see where these happened, so only the error's words can tie them to it.
        is_unplaced = not doubts and _NO_RUNTIME.search(said)
        if entry.call in said or _NOT_SUPPORTED.search(said) or is_unplaced:
            return doubts[-1] if doubts else _doubt_of(entry)
    return None if exception else _latest_doubt(summary)


def _doubt_of(entry: NotSimulated) -> Doubt:
    return Doubt("call", text.describe_not_simulated(entry), "")


def _latest_doubt(summary: Summary) -> Doubt | None:
    """Where no exception was seen, any doubt could be the cause."""
    if summary.doubts:
        return summary.doubts[-1]
    if summary.not_simulated:
        return _doubt_of(summary.not_simulated[-1])
    return Doubt("float", "", "") if summary.made_up_value_read else None
