"""What happened in a simulation, read from the log that native/events.c writes."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from imgprobe.gpus import Gpu
from imgprobe.simulation import hardware
from imgprobe.simulation.memory_use import MemoryUse

STATIC_RUNTIME = "a statically linked CUDA runtime"
# Code that is compiled into memory, as CuTe DSL's is, loads its kernels from no file.
_MADE_IN_MEMORY = "(compiled at run time)"
# A process does not repeat these, so they apply to all that it does later.
_WRITTEN_ONCE = "made-up|not-simulated|private-table"
# These name the kernels of attention libraries that neither torch nor Transformer Engine chooses between.
_ATTENTION_KERNELS = {
    "FlashAttention 4": r"flash_attn.*(Forward|Backward)Sm\d+",
    "FlashAttention 3": r"FlashAttn(Fwd|Bwd)Sm\d+",
    "FlashAttention 2": r"(?<!pytorch_)flash\d+flash_(fwd|bwd)|^_Z\d+flash_(fwd|bwd)",
    "FlashInfer": r"flashinfer.*(Prefill|Decode)",
    "FlexAttention": r"triton_tem_.*flex_attention",
}


@dataclass(frozen=True)
class Compile:
    compiler: str
    name: str
    seconds: float
    succeeded: bool


@dataclass(frozen=True)
class NotSimulated:
    call: str
    library: str
    package: str


@dataclass(frozen=True)
class Fault:
    """An error that the simulated GPU returned, as the real one would."""

    kind: str
    """A key of `faults.KINDS`."""
    kernel: str
    library: str
    package: str
    architectures: tuple[str, ...]
    detail: str
    python_line: str
    rank: int | None
    after_made_up_size: bool
    """Whether a made-up integer had reached the host, from which a size may have been computed."""
    noticed: bool = False
    """Whether the program read the error."""
    survived: bool = False
    """Whether the process went on to use the GPU successfully."""


@dataclass(frozen=True)
class Doubt:
    """Something that would have been otherwise on a real GPU."""

    kind: str
    """It is `call` for a call that is not simulated, and `float` or `integer` for a made-up value that was read."""
    call: str
    python_line: str


@dataclass(frozen=True)
class Attention:
    backend: str
    is_fused: bool = True
    reason: str = ""
    """Why no fused backend ran, unless the program asked for that."""
    python_line: str = ""


@dataclass(frozen=True)
class Uncaught:
    """An exception that ended a Python process, or that a process printed or sent to another."""

    text: str
    """The type and the message of it and of each exception that led to it."""
    python_line: str
    rank: int | None
    cause: Doubt | None = None
    """The doubt that could have caused it."""
    survived: bool = False
    """Whether the job went on to use the GPU, as when a helper process fails or an error is only logged."""

    @property
    def is_exit(self) -> bool:
        """Whether it is only a call of sys.exit with a number, which says nothing of the reason."""
        return bool(re.fullmatch(r"SystemExit: -?\d+", self.text))


@dataclass
class Summary:
    gpu: Gpu
    count: int
    kernels: dict[str, set[str]] = field(default_factory=dict)
    """The names of the kernels that were launched and checked, by package."""
    library_calls: dict[str, set[str]] = field(default_factory=dict)
    """The functions of cuBLAS and cuDNN that were asked to compute. They accept every problem."""
    compiles: list[Compile] = field(default_factory=list)
    compiler_output: str = ""
    """What the last torch extension that failed to build printed."""
    graphs: int = 0
    memory: list[MemoryUse] = field(default_factory=list)
    ran_out: Fault | None = None
    """Where the job first ran out of memory, if it was then given more."""
    made_up_routing: bool = False
    untried_candidates: int = 0
    """Triton's autotuner would have compiled this many more variants of its kernels."""
    world_size: int | None = None
    """This is set if ranks were stood in for."""
    ranks: dict[int, str] = field(default_factory=dict)
    """Each rank of those that ran, with the reason for it."""
    has_joined: bool = False
    """Whether torch.distributed was started with that many ranks."""
    not_simulated: list[NotSimulated] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    exceptions: list[Uncaught] = field(default_factory=list)
    """The first is the earliest, and under torchrun the others follow from it."""
    handled: list[Uncaught] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    made_up_value_read: bool = False
    attention: list[Attention] = field(default_factory=list)
    venv_writes: dict[str, str] = field(default_factory=dict)
    """Each path, with the Python line that wrote it."""
    spared_checkpoints: dict[str, str] = field(default_factory=dict)
    """Each earlier checkpoint file that the command would have replaced or deleted, with the Python line."""
    hosts: dict[str, str] = field(default_factory=dict)
    """Each other machine that the command tried to reach, with the Python line."""
    steps: int = 0
    """The optimizer steps that were counted, if a number of them was asked for."""
    ended_after_steps: bool = False

    @property
    def model(self) -> hardware.GpuModel:
        return hardware.model_of(self.gpu)

    @property
    def fullest(self) -> MemoryUse | None:
        return max(self.memory, key=lambda each: (each.fit == "does not fit", each.needed), default=None)


def read(log: Path, gpu: Gpu, count: int, since: int = 0, running: int | None = None) -> Summary:
    reader = _Reader(Summary(gpu, count))
    data = log.read_bytes()
    lasting = re.findall(rf"^{running}\t-?\d+\t(?:{_WRITTEN_ONCE})\t.*$".encode(), data[:since], re.MULTILINE)
    # What follows the last newline is a line that a running or killed process has not finished.
    for line in (*lasting, *data[since:].split(b"\n")[:-1]):
        try:
            process, rank, kind, *fields = line.decode(errors="replace").replace("\x1f", "\n").split("\t")
            reader.add(int(process), None if rank == "-1" else int(rank), kind, fields)
        except ValueError:
            reader.add_not_simulated("an event that could not be read from the simulator's log", "")
    # Of the processes that used one GPU as one rank, the largest is shown.
    largest = {(use.rank, use.device): use for use in sorted(reader.memory.values(), key=lambda use: use.peak)}
    used = (use for use in largest.values() if use.peak)
    reader.summary.memory = sorted(used, key=lambda use: (use.rank or 0, use.device))
    return reader.summary


class _Reader:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.memory: dict[tuple[int, int], MemoryUse] = {}
        self.has_doubtful_allocation = False
        self.made_up_size = False
        # These are indexes into the summary's faults, by process.
        self.unnoticed: dict[int, list[int]] = {}
        self.unsurvived: dict[int, list[int]] = {}
        # These are the exceptions that a process would survive by going on, each as its list and its index.
        self.pending: dict[int, list[tuple[list[Uncaught], int]]] = {}

    def add(self, process: int, rank: int | None, kind: str, fields: list[str]) -> None:
        summary = self.summary
        if kind in ("kernel", "library-call", "memory"):
            for index in self.unsurvived.pop(process, []):
                summary.faults[index] = replace(summary.faults[index], survived=True)
            for exceptions, index in self.pending.pop(process, []):
                exceptions[index] = replace(exceptions[index], survived=True)
        match kind, fields:
            case "kernel", [name, library]:
                summary.kernels.setdefault(package_of(library) or _MADE_IN_MEMORY, set()).add(name)
                for backend, pattern in _ATTENTION_KERNELS.items():
                    if re.search(pattern, name):
                        self.add_attention(Attention(backend))
            case "library-call", [name, library]:
                summary.library_calls.setdefault(library, set()).add(name)
            case "compile", [compiler, name, seconds, succeeded]:
                summary.compiles.append(Compile(compiler, name, float(seconds), succeeded == "1"))
            case "compiler-output", [output]:
                summary.compiler_output = output
            case "graph", _:
                summary.graphs += 1
            case "memory", [device, size]:
                use = self.memory_of(process, rank, device)
                use.peak = max(use.peak, int(size))
            case "uses", [device, reserved, sizes, line]:
                use = self.memory_of(process, rank, device)
                use.reserved, use.of_torch, use.python_line = int(reserved), tuple(map(int, sizes.split())), line
            case "connections", [device, count]:
                self.memory_of(process, rank, device).connections += int(count)
            case "overdraft", [size]:
                self.has_doubtful_allocation |= self.made_up_size and int(size) > summary.model.memory
            case "ran-out", [line]:
                fault = Fault("out-of-memory", "", "", "", (), "", line, rank, self.has_doubtful_allocation)
                summary.ran_out = summary.ran_out or fault
            case "routing", _:
                summary.made_up_routing = True
            case "untried", _:
                summary.untried_candidates += 1
            case "world", [size]:
                summary.world_size = int(size)
            case "rank", [number, reason]:
                summary.ranks[int(number)] = reason
            case "joined", _:
                summary.has_joined = True
            case "not-simulated", [call, library, *_]:
                self.add_not_simulated(call, library)
            case "private-table", [library]:
                self.add_not_simulated(STATIC_RUNTIME, library)
            case "made-up", [what, *_]:
                summary.made_up_value_read = True
                self.made_up_size |= what == "integer"
            case "fault", [fault_kind, kernel, library, codes, detail, line]:
                for indexes in (self.unnoticed, self.unsurvived):
                    indexes.setdefault(process, []).append(len(summary.faults))
                where = (kernel, library, package_of(library), tuple(dict.fromkeys(codes.split())))
                summary.faults.append(Fault(fault_kind, *where, detail, line, rank, self.made_up_size))
            case "error-read", _:
                for index in self.unnoticed.pop(process, []):
                    summary.faults[index] = replace(summary.faults[index], noticed=True)
            case "exception" | "handled", [text, line, parent, *cause]:
                exceptions = summary.exceptions if kind == "exception" else summary.handled
                survivor = process if kind == "handled" else int(parent)
                # A job does not survive one of its ranks, even if the rank that started it goes on for a while.
                if kind == "handled" or not rank:
                    self.pending.setdefault(survivor, []).append((exceptions, len(exceptions)))
                exceptions.append(Uncaught(text, line, rank, Doubt(*cause) if cause[0] else None))
            case "doubt", [doubt_kind, call, line]:
                summary.doubts.append(Doubt(doubt_kind, call, line))
            case "attention", [backend, is_fused, reason, line]:
                self.add_attention(Attention(backend, is_fused == "1", reason, line))
            case "venv-write", [path, line]:
                summary.venv_writes.setdefault(path, line)
            case "checkpoint", [path, line]:
                summary.spared_checkpoints.setdefault(path, line)
            case "network", [host, line]:
                summary.hosts.setdefault(host, line)
            case "step", [taken, _]:
                summary.steps = max(summary.steps, int(taken))
            case "held", _:
                summary.ended_after_steps = True
            case _:
                raise ValueError(kind)

    def memory_of(self, process: int, rank: int | None, device: str) -> MemoryUse:
        return self.memory.setdefault((process, int(device)), MemoryUse(rank, int(device), self.summary.model.memory))

    def add_attention(self, attention: Attention) -> None:
        if attention not in self.summary.attention:
            self.summary.attention.append(attention)

    def add_not_simulated(self, call: str, library: str) -> None:
        entry = NotSimulated(call, library, package_of(library))
        if entry not in self.summary.not_simulated:
            self.summary.not_simulated.append(entry)


@functools.cache
def package_of(library: str) -> str:
    """Name the distribution that installed a file. A file of no distribution stands for itself."""
    path = Path(os.path.normpath(library))
    if "triton_cache_dir" in path.parts:
        return "triton"
    if "torchinductor_cache_dir" in path.parts:
        return "torch.compile"
    for folder in path.parents:
        if folder.name not in ("site-packages", "dist-packages"):
            continue
        entry = os.fsencode(f"\n{path.relative_to(folder)},")
        for record in folder.glob("*.dist-info/RECORD"):
            if os.access(record, os.R_OK) and entry in b"\n" + record.read_bytes():
                return record.parent.name.partition("-")[0].replace("_", "-")
    return path.name
