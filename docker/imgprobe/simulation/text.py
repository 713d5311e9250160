"""A simulation's summary, for people."""

from __future__ import annotations

import os
import shutil
import subprocess

from imgprobe.simulation.activity import Doubt, Fault, NotSimulated, Summary
from imgprobe.simulation.faults import KINDS
from imgprobe.simulation.memory_use import gibibytes

_LONGEST_NAME = 200
_REASONS = {
    "first": "the first rank",
    "named": "named with --rank",
    "pipeline": "sends to or receives from another, as a pipeline's stage does",
    "broadcast": "broadcasts values that another needs",
}


def describe(summary: Summary) -> str:
    count = summary.world_size or summary.count
    lines = [f"Simulated {count} x {summary.model.name} ({summary.gpu.sm}). Values and speed mean nothing."]
    kernels = [f"{package}: {len(names)}" for package, names in sorted(summary.kernels.items())]
    calls = [f"{library}: {', '.join(sorted(names))}" for library, names in sorted(summary.library_calls.items())]
    sections = {
        "Distinct kernels launched, by package": kernels or ["none"],
        "Accepted without a check": calls,
        "Attention ran in": list(dict.fromkeys(each.backend for each in summary.attention)),
        "Compiled at run time": _compiles(summary),
        "Ranks that ran, and stood in for the others": _ranks(summary),
        "Peak GPU memory": _memory(summary),
        "Not simulated": [describe_not_simulated(entry) for entry in summary.not_simulated],
    }
    for title, entries in sections.items():
        if entries:
            lines += [f"{title}:", *(f"  {entry}" for entry in entries)]
    if summary.graphs:
        lines.append(f"CUDA graphs captured: {summary.graphs}")
    return "\n".join(lines)


def _compiles(summary: Summary) -> list[str]:
    lines = []
    for compiler in sorted({each.compiler for each in summary.compiles}):
        compiles = [each for each in summary.compiles if each.compiler == compiler]
        slowest = max(compiles, key=lambda each: each.seconds)
        line = f"{compiler}: {len(compiles)} in {sum(each.seconds for each in compiles):.1f} s"
        if failed := sum(not each.succeeded for each in compiles):
            line += f", of which {failed} failed"
        lines.append(f"{line} (slowest: {slowest.name}, {slowest.seconds:.1f} s)")
    if summary.untried_candidates:
        lines.append(f"A real GPU would compile {summary.untried_candidates} more candidates of Triton's autotuner.")
    return lines


def _memory(summary: Summary) -> list[str]:
    lines = [line for use in summary.memory for line in use.describe()]
    if lines and summary.made_up_routing:
        lines.append("Routing was made up, and is even. A mixture of experts needs more where its routing is uneven.")
    if lines and summary.steps == 1:
        lines.append("Only one optimizer step ran. Later steps need more, since they begin with the optimizer's state.")
    return lines


def _ranks(summary: Summary) -> list[str]:
    reasons = {reason: [str(x) for x in sorted(summary.ranks) if summary.ranks[x] == reason] for reason in _REASONS}
    return [f"{', '.join(ranks)}: {_REASONS[reason]}" for reason, ranks in reasons.items() if ranks]


def describe_world(summary: Summary) -> str:
    ranks = ", ".join(map(str, sorted(summary.ranks)))
    ran = f"ranks {ranks} ran" if len(summary.ranks) > 1 else f"rank {ranks} ran"
    return f"Of its {summary.world_size} ranks, {ran}" + (
        ", and the others were stood in for." if len(summary.ranks) != summary.world_size else "."
    )


def describe_not_simulated(entry: NotSimulated) -> str:
    return f"{entry.call}, in {_origin(entry.library, entry.package)}" if entry.library else entry.call


def describe_doubt(doubt: Doubt) -> str:
    if doubt.kind == "call":
        what, where = f"{doubt.call}, which is not simulated", f"It was called at {doubt.python_line}."
    else:
        what, where = "a value that the simulator made up", f"That value was read at {doubt.python_line}."
    return f"The cause may be {what}. {where}" if doubt.python_line else f"The cause may be {what}."


def describe_fault(fault: Fault, summary: Summary) -> str:
    gpu = f"{summary.model.name} ({summary.gpu.sm})"
    kernel = f"The kernel {_demangle(fault.kernel)}" if fault.kernel else "A module"
    if fault.library:
        kernel += f" in {_origin(fault.library, fault.package)}"
    memory, architectures = gibibytes(summary.model.memory), ", ".join(fault.architectures)
    fields = {"kernel": kernel, "gpu": gpu, "memory": memory, "architectures": architectures}
    what = KINDS[fault.kind].what.format(**fields, sm=summary.gpu.sm, arch=summary.gpu.arch)
    return " ".join(filter(None, (what, fault.detail, describe_place(fault.python_line, fault.rank))))


def describe_place(python_line: str, rank: int | None) -> str:
    if not python_line:
        return ""
    return f"It happened at {python_line}." if rank is None else f"It happened on rank {rank}, at {python_line}."


def _origin(library: str, package: str) -> str:
    name = os.path.basename(library)
    return name if package in (name, "") else f"{name} (package {package})"


def _demangle(name: str) -> str:
    """binutils, which gcc needs, has c++filt."""
    if name.startswith("_Z") and (program := shutil.which("c++filt")):
        name = subprocess.run([program, "--no-params", name], capture_output=True, text=True).stdout.strip() or name
    return name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "..."
