"""Turns a simulation into findings. It fails only for what a real GPU would do too."""

from __future__ import annotations

import re
import signal
from dataclasses import asdict, replace
from typing import Any

from imgprobe.findings import Finding, Level, Status
from imgprobe.simulation import text
from imgprobe.simulation.activity import Fault, Summary, Uncaught
from imgprobe.simulation.faults import KINDS

LEVEL: Level = "simulated"
_CONFIRM = "Run it on a real GPU to find out."
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGKILL)
# 124 is the status that `timeout` gives.
_STOPPED = (124, -signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGINT)
# This is how torchrun and torch.multiprocessing report a rank's signal.
_CRASHED_RANK = re.compile(r"(?:ChildFailedError|ProcessExitedException).*\b(SIG(?:SEGV|BUS|ILL|FPE|ABRT|KILL))\b")
_FAILED_COMPILE = re.compile(r"Compil\w+Error|PTXASError|Error building extension|NVRTC_ERROR_COMPILATION|nvrtc: error")
_DRIVER_FILES = re.compile(r"nvidia-smi|/dev/nvidia|/proc/driver/nvidia")
_TOO_FEW_GPUS = re.compile(r"invalid device (ordinal|id)|Duplicate GPU detected", re.IGNORECASE)


def judge(
    summary: Summary, status: int, subject: str, error: str = "", last_line: str = "", actor: str = "The command"
) -> list[Finding]:
    """Give the verdict `simulate.run`, and `simulate.not-simulated` if a part of the command was left out.

    `status` is the command's exit status, with a signal in either subprocess's form or a shell's.
    `error` is the text of the exception that ended it, if it was caught and so not seen by the simulator.
    `last_line` is what it printed as it failed, and `actor` is what the messages call it.
    """
    exception = summary.exceptions[0] if summary.exceptions else None
    if error and not exception:
        exception = Uncaught(error, "", None, summary.made_up_value_read)
    verdict, message, remedy = _verdict(summary, status, exception if status else None, last_line)
    message = message.replace("The command", actor, 1)
    arch = summary.gpu.arch
    found = [Finding("simulate.run", verdict, arch, LEVEL, subject, message, remedy, _evidence(summary, status))]
    if summary.not_simulated:
        parts = "; ".join(text.describe_not_simulated(entry) for entry in summary.not_simulated)
        message = f"These were not simulated, so nothing is known of them: {parts}."
        evidence = {"calls": [asdict(entry) for entry in summary.not_simulated]}
        found.append(Finding("simulate.not-simulated", "warn", arch, LEVEL, subject, message, _CONFIRM, evidence))
    return found


def _verdict(
    summary: Summary, status: int, exception: Uncaught | None, last_line: str
) -> tuple[Status, str, str | None]:
    for fault in summary.faults:
        if _is_fatal(fault, status, exception):
            return _of_fault(_latest_like(fault, summary), summary, exception)
    if status:
        return _of_failure(summary, status, exception, last_line)
    for fault in summary.faults:
        if not KINDS[fault.kind].routine:
            message = f"{text.describe_fault(fault, summary)} The command saw the error and carried on."
            return "warn", message, _remedy(fault, summary)
    kernels = sum(len(names) for names in summary.kernels.values())
    if not kernels and not summary.library_calls:
        return "skip", f"The command succeeded, but launched no kernel on the simulated {summary.model.name}.", None
    peak = text.gibibytes(max((peak.bytes for peak in summary.peaks), default=0))
    message = (
        f"The command ran to its end on a simulated {summary.model.name}. Distinct kernels launched: {kernels}. "
        f"Peak memory: {peak} of {text.gibibytes(summary.model.memory)}. Values and speed were not checked."
    )
    return "pass", message, None


def _is_fatal(fault: Fault, status: int, exception: Uncaught | None) -> bool:
    if KINDS[fault.kind].silent or (fault.kernel and not fault.noticed):
        # The kernel did not run and the program does not know, so its results are wrong whatever its status.
        return True
    if exception:
        return bool(re.search(KINDS[fault.kind].words, exception.text))
    return status != 0 and not fault.survived


def _latest_like(fault: Fault, summary: Summary) -> Fault:
    """Earlier faults of a routine kind were recovered from."""
    if not KINDS[fault.kind].routine or not fault.noticed:
        return fault
    return [other for other in summary.faults if (other.kind, other.rank) == (fault.kind, fault.rank)][-1]


def _remedy(fault: Fault, summary: Summary) -> str:
    return KINDS[fault.kind].remedy.format(sm=summary.gpu.sm, arch=summary.gpu.arch)


def _of_fault(fault: Fault, summary: Summary, exception: Uncaught | None) -> tuple[Status, str, str]:
    if exception and not fault.python_line:
        fault = replace(fault, python_line=exception.python_line, rank=exception.rank)
    message = text.describe_fault(fault, summary)
    if KINDS[fault.kind].depends_on_sizes and fault.after_made_up_size:
        return "warn", f"{message} The size may have come from a value that the simulator made up.", _CONFIRM
    return "fail", message, _remedy(fault, summary)


def _of_failure(summary: Summary, status: int, exception: Uncaught | None, last_line: str) -> tuple[Status, str, str]:
    """Judge a failure that no fault of the GPU explains."""
    said = exception.text if exception else last_line
    crashed_rank = _CRASHED_RANK.search(said)
    crash = next((each.name for each in _CRASHES if status in (-each, 128 + each)), crashed_rank and crashed_rank[1])
    if crash:
        return "warn", f"The command was ended by {crash}, which the simulator itself may have caused.", _CONFIRM
    if status in _STOPPED:
        return (
            "warn",
            "The command was stopped before its end, as by a time limit.",
            "Give it more time or fewer steps.",
        )
    message = f"The command exited with status {status}."
    if exception:
        place = text.describe_place(exception.python_line, exception.rank)
        message = f"The command failed with {_shorten(said).rstrip('.')}. {place}".rstrip()
    elif last_line:
        message += f" It last printed: {last_line.rstrip('.')}."
    if _FAILED_COMPILE.search(said):
        remedy = f"Fix the compiler's error, or use a release of that package that supports {summary.gpu.sm}."
        if summary.compiler_error:
            message += f" The compiler said: {summary.compiler_error}"
        return "fail", message, remedy
    if _TOO_FEW_GPUS.search(said):
        remedy = "Give the number of GPUs to simulate, with --gpus for `run` or --ranks for `verify`."
        return "warn", f"{message} It may need more than the {summary.count} GPU(s) that were simulated.", remedy
    if summary.not_simulated or _DRIVER_FILES.search(said):
        return "warn", f"{message} The cause may be something that is not simulated.", _CONFIRM
    if exception.after_made_up_value if exception else summary.made_up_value_read:
        return "warn", f"{message} The cause may be a value that the simulator made up.", _CONFIRM
    return "fail", message, "Fix that error. No made-up value had been read, so expect it on a real GPU too."


def _shorten(message: str) -> str:
    """A compiler's complaint is usually far into a long message."""
    if len(message) <= 400:
        return message
    complaint = re.search(r"\b\w+ fatal\s*:[^|]{1,200}|\berror: [^|]{1,200}", message[200:])
    return f"{message[:200]} ... {complaint[0].strip() if complaint else message[-200:]}"


def _evidence(summary: Summary, status: int) -> dict[str, Any]:
    return {
        "exit_status": status,
        "gpu": summary.model.name,
        "gpus": summary.count,
        "memory": summary.model.memory,
        "peaks": [asdict(peak) for peak in summary.peaks],
        "kernels": {package: len(names) for package, names in summary.kernels.items()},
        "library_calls": {library: sorted(names) for library, names in summary.library_calls.items()},
        "compiles": [asdict(each) for each in summary.compiles],
        "graphs": summary.graphs,
        "faults": [asdict(fault) for fault in list(dict.fromkeys(summary.faults))[:20]],
        "made_up_value_read": summary.made_up_value_read,
    }
