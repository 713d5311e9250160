"""The errors that the simulated GPU returns as the real one would, and what a report says of each kind."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FaultKind:
    """The texts may use {kernel}, {gpu}, {memory}, {architectures}, {sm} and {arch}."""

    what: str
    words: str
    """A pattern for the exceptions that the fault causes."""
    remedy: str
    depends_on_sizes: bool = False
    routine: bool = False
    """Whether allocators and autotuners cause it on purpose, and recover."""
    silent: bool = False
    """Whether the program is given no error, though a real run would hang, stop later or be wrong."""


KINDS = {
    "no-kernel-image": FaultKind(
        "{kernel} has no code for the {gpu}. It has {architectures}.",
        r"no kernel image|NoKernelImage|NO_BINARY_FOR_GPU|\b209\b",
        "Install a build of that library for {sm}, or rebuild it with {arch} in TORCH_CUDA_ARCH_LIST.",
    ),
    "threads": FaultKind(
        "{kernel} was launched with a block that the {gpu} refuses.",
        "invalid (configuration|argument)|out of resource",
        "Launch it with fewer threads.",
        depends_on_sizes=True,
    ),
    "grid": FaultKind(
        "{kernel} was launched with a grid that the {gpu} refuses.",
        "invalid (configuration|argument)",
        "Check the sizes from which the grid is computed.",
        depends_on_sizes=True,
    ),
    "shared-memory": FaultKind(
        "{kernel} needs more shared memory than it can have on the {gpu}.",
        "invalid argument|shared memory",
        "Use smaller blocks or fewer stages. Above 48 KB, a CUDA kernel must also opt in with cudaFuncSetAttribute.",
        routine=True,
    ),
    "out-of-memory": FaultKind(
        "The command ran out of memory on the {gpu}, which has {memory}.",
        "out of memory|OutOfMemory",
        "Use a smaller batch, activation checkpointing, or sharding over more GPUs.",
        depends_on_sizes=True,
        routine=True,
    ),
    "capture": FaultKind(
        "The command made a call that is not permitted while a CUDA graph is being captured.",
        "captur",
        "Move that call out of the captured code.",
    ),
}
