"""Turns a simulation into findings. It fails only for what a real GPU would do too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from imgprobe.findings import Finding, Level, Status
from imgprobe.simulation import failures, text
from imgprobe.simulation.activity import Fault, Summary, Uncaught
from imgprobe.simulation.faults import KINDS
from imgprobe.simulation.memory_use import gibibytes

LEVEL: Level = "simulated"
_CONFIRM = failures.CONFIRM


def judge(
    summary: Summary, status: int, subject: str, error: str = "", last_line: str = "", actor: str = "The command"
) -> list[Finding]:
    """Give the verdict `simulate.run`, and then a warning for each other thing that the user should know.

    `status` is the command's exit status, with a signal in either subprocess's form or a shell's.
    `error` is the text of the exception that ended it, if it was caught and so not seen by the simulator.
    `last_line` is what it printed as it failed, and `actor` is what the messages call it.
    """
    exception = failures.first_exception(summary, error) if status else None
    verdict, message, remedy = _verdict(summary, status, exception, last_line)
    message = message.replace("The command", actor, 1)
    arch = summary.gpu.arch
    found = [Finding("simulate.run", verdict, arch, LEVEL, subject, message, remedy, _evidence(summary, status))]
    for name, message, remedy, evidence in _warnings(summary):
        message = message.replace("The command", actor, 1)
        found.append(Finding(f"simulate.{name}", "warn", arch, LEVEL, subject, message, remedy, evidence))
    return found


def _warnings(summary: Summary) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    if (fullest := summary.fullest) and fullest.fit == "tight" and not _was_refused_memory(summary):
        message = (
            f"Memory is {fullest.verdict} on {fullest.title}, once NCCL and the libraries have their allowance. "
            "It may run out on a real GPU."
        )
        yield "memory", message, KINDS["out-of-memory"].remedy, {"fit": fullest.fit, "room": fullest.room}
    if summary.not_simulated:
        parts = "; ".join(text.describe_not_simulated(entry) for entry in summary.not_simulated)
        message = f"These were not simulated, so nothing is known of them: {parts}."
        yield "not-simulated", message, _CONFIRM, {"calls": [asdict(entry) for entry in summary.not_simulated]}
    if unfused := next((each for each in summary.attention if each.reason), None):
        message = (
            f"The command fell back to {unfused.backend}, whose memory grows with the square of the sequence length. "
            f"{unfused.reason}. {text.describe_place(unfused.python_line, None)}"
        )
        remedy = "Change the setting that rules the fused kernels out, or install a FlashAttention that takes it."
        yield "attention", message.rstrip(), remedy, {"unfused": asdict(unfused)}
    for path, line in list(summary.venv_writes.items())[:1]:
        message = f"The command wrote {path}, which is inside an installed package. {text.describe_place(line, None)}"
        remedy = (
            "Clusters often mount the image read-only. Point that package's cache at another folder, "
            "or make those files in a step of the build."
        )
        yield "venv-write", message.rstrip(), remedy, {"paths": list(summary.venv_writes)}
    for path, line in list(summary.spared_checkpoints.items())[:1]:
        message = (
            f"The command would have replaced or deleted {path}. A simulation's weights are made up, so that file was "
            f"kept, and what the command wrote has .simulated added to its name. {text.describe_place(line, None)}"
        )
        remedy = "Give a simulated run an output folder of its own, so that no real run resumes from what it saves."
        yield "checkpoint", message.rstrip(), remedy, {"paths": list(summary.spared_checkpoints)}
    for line in list(summary.hosts.values())[:1]:
        message = f"The command tried to reach {', '.join(summary.hosts)}. {text.describe_place(line, None)}"
        remedy = (
            "Compute nodes often have no internet access. Download what it needs beforehand, "
            "and turn on offline modes such as HF_HUB_OFFLINE=1 and WANDB_MODE=offline."
        )
        yield "network", message.rstrip(), remedy, {"hosts": list(summary.hosts)}


def _verdict(
    summary: Summary, status: int, exception: Uncaught | None, last_line: str
) -> tuple[Status, str, str | None]:
    fullest = summary.fullest
    if summary.ran_out and fullest:
        detail = (
            f"It needs {gibibytes(fullest.needed)} on {fullest.title}, which is {gibibytes(-fullest.room)} too much."
        )
        return _of_fault(replace(summary.ran_out, detail=detail), summary, None)
    doubtful = []
    for fault in summary.faults:
        if _is_fatal(fault, status, exception):
            verdict = _of_fault(_latest_like(fault, summary), summary, exception)
            # The program went on after a silent fault, so one that is in doubt must not hide a later failure.
            if verdict[0] == "fail" or not KINDS[fault.kind].silent:
                return verdict
            doubtful.append(verdict)
    if status:
        return failures.judge(summary, status, exception, last_line)
    if doubtful:
        return doubtful[0]
    for fault in summary.faults:
        if KINDS[fault.kind].suspect:
            return "warn", text.describe_fault(fault, summary), _remedy(fault, summary)
        if not KINDS[fault.kind].routine:
            message = f"{text.describe_fault(fault, summary)} The command saw the error and carried on."
            return "warn", message, _remedy(fault, summary)
    kernels = sum(len(names) for names in summary.kernels.values())
    if not kernels and not summary.library_calls:
        return "skip", f"The command succeeded, but launched no kernel on the simulated {summary.model.name}.", None
    if summary.world_size and summary.world_size > 1 and not summary.has_joined:
        message = (
            f"The command did not start torch.distributed, so it ran as one process and not as {summary.world_size}."
        )
        return "warn", message, "Give it the options that make it distributed, or leave out the world size."
    peak = gibibytes(fullest.needed if fullest else 0)
    plural = "" if summary.steps == 1 else "s"
    ran = f"took {summary.steps} optimizer step{plural}" if summary.ended_after_steps else "ran to its end"
    message = (
        f"The command {ran} on a simulated {summary.model.name}. Distinct kernels launched: {kernels}. "
        f"Peak memory: {peak} of {gibibytes(summary.model.memory)}. Values and speed were not checked."
    )
    return "pass", f"{message} {text.describe_world(summary)}" if summary.world_size else message, None


def _was_refused_memory(summary: Summary) -> bool:
    """Whether an error about memory ended the job, so that its peak is not all that it needs."""
    words = KINDS["out-of-memory"].words
    is_refused = any(fault.kind == "out-of-memory" for fault in summary.faults)
    return is_refused and any(re.search(words, each.text) for each in summary.exceptions if not each.survived)


def _is_fatal(fault: Fault, status: int, exception: Uncaught | None) -> bool:
    if KINDS[fault.kind].suspect:
        return False
    if KINDS[fault.kind].silent or (fault.kernel and not fault.noticed):
        # The kernel did not run and the program does not know, so its results are wrong whatever its status.
        return True
    if exception and not exception.is_exit:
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


def _evidence(summary: Summary, status: int) -> dict[str, Any]:
    fullest, is_refused = summary.fullest, _was_refused_memory(summary)
    return {
        "exit_status": status,
        "gpu": summary.model.name,
        "gpus": summary.count,
        "memory": summary.model.memory,
        "peaks": [use.evidence() for use in summary.memory],
        "fit": "does not fit" if is_refused else fullest and fullest.fit,
        "needed": None if is_refused else fullest and fullest.needed,
        "room": None if is_refused else fullest and fullest.room,
        "made_up_routing": summary.made_up_routing,
        "world_size": summary.world_size,
        "ranks_that_ran": sorted(summary.ranks),
        "kernels": {package: len(names) for package, names in summary.kernels.items()},
        "library_calls": {library: sorted(names) for library, names in summary.library_calls.items()},
        "compiles": [asdict(each) for each in summary.compiles],
        "untried_candidates": summary.untried_candidates,
        "graphs": summary.graphs,
        "faults": [asdict(fault) for fault in list(dict.fromkeys(summary.faults))[:20]],
        "made_up_value_read": summary.made_up_value_read,
        "attention": [each.backend for each in summary.attention],
        "optimizer_steps": summary.steps or None,
    }
