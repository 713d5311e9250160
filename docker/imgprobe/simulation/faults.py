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
    suspect: bool = False
    """Whether the program is given no error, and is likely but not sure to be wrong."""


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
    "launch-bounds": FaultKind(
        "{kernel} was launched with a block that its launch bounds rule out.",
        "invalid argument",
        "Launch it with the block that it was compiled for, or change its __launch_bounds__.",
        depends_on_sizes=True,
    ),
    "registers": FaultKind(
        "{kernel} needs more registers than a block can have on the {gpu}.",
        "too many resources|OutOfResources|OUT_OF_RESOURCES",
        "Launch it with fewer threads, or give it __launch_bounds__ so that the compiler uses fewer registers.",
        routine=True,
    ),
    "cluster": FaultKind(
        "{kernel} was launched with a cluster of blocks that the {gpu} refuses.",
        "(?i)cluster",
        "Use a smaller cluster, or the one that the kernel requires. Clusters need Hopper or later. From 9 to 16 "
        "blocks, the kernel must opt in with cudaFuncAttributeNonPortableClusterSizeAllowed.",
    ),
    "cooperative": FaultKind(
        "{kernel} was launched as cooperative with more blocks than the {gpu} can hold at once.",
        "(?i)cooperative",
        "Compute the grid from cudaOccupancyMaxActiveBlocksPerMultiprocessor and the number of multiprocessors.",
        depends_on_sizes=True,
    ),
    "tensor-map": FaultKind(
        "The command made a TMA descriptor (a tensor map) that the {gpu} refuses.",
        "invalid argument|INVALID_VALUE|TMA|(?i:tensor.?map)",
        "Pad the tensor or change the tile so that it keeps that rule of cuTensorMapEncodeTiled.",
        depends_on_sizes=True,
    ),
    "trap": FaultKind(
        "{kernel} was launched, but its body was compiled away for the {gpu}: it only traps, complains or returns. "
        "It has {architectures}.",
        "",
        "Use an operation or a build of that library that supports {sm}.",
        silent=True,
    ),
    "grid": FaultKind(
        "{kernel} was launched with a grid that the {gpu} refuses.",
        "invalid (configuration|argument)|(?i:cluster)",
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
        "captur|CUBLAS_STATUS_|CUDNN_STATUS_",
        "Move that call out of the captured code. If only a first call makes it, run the code once before the capture.",
    ),
    "capture-streams": FaultKind(
        "The streams of a CUDA graph's capture depend on each other in a way that is not permitted.",
        "captur",
        "Inside the capture, make each other stream wait for the capturing one before its work, and make the "
        "capturing one wait for it afterwards. Wait for earlier work before the capture begins.",
    ),
    "left-out-of-graph": FaultKind(
        "{kernel} was launched on the default stream while a CUDA graph was captured, so no replay runs it.",
        "(?!)",
        "Launch it on the current stream, which at::cuda::getCurrentCUDAStream() gives in a torch extension.",
        suspect=True,
    ),
    "shared-gpu": FaultKind(
        "Two ranks of one NCCL group use the same GPU.",
        "invalid usage|Duplicate GPU",
        "Give each rank its own GPU before its first collective, as with torch.cuda.set_device(LOCAL_RANK).",
    ),
    "collective": FaultKind(
        "The ranks of an NCCL group made different calls, which hangs or gives wrong values on real GPUs.",
        "",
        "Make every rank of the group call the same collectives in the same order, with the same type and root.",
        silent=True,
    ),
    "collective-size": FaultKind(
        "The ranks of an NCCL group gave one call different sizes, which hangs or gives wrong values on real GPUs.",
        "",
        "Give it tensors of the same size on every rank, by padding or by exchanging the sizes first.",
        depends_on_sizes=True,
        silent=True,
    ),
}
