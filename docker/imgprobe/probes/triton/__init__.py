"""Triton compiles for each target with the assembler that it really resolves, and its kernels match torch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from imgprobe.assembler import ask_triton, installations, ptxas, releases, verdict
from imgprobe.assembler.entry import PtxasFile
from imgprobe.assembler.installations import Installation
from imgprobe.assembler.selection import Assembler
from imgprobe.gpus import Gpu
from imgprobe.harness.steps import GPU_REMEDY, Context, Outcome, Step, StepFailed
from imgprobe.probes.common import comparison, cubin
from imgprobe.probes.triton import driver_search
from imgprobe.system import child
from imgprobe.system.venvs import Venv
from imgprobe.versions import show

_OTHER_REMEDY = "Try another Triton release. The evidence has the end of the compiler's log."


def steps(context: Context) -> Iterator[Step]:
    if context.venv.has("triton"):
        yield from _default_steps(context)
        yield from driver_search.steps(context.gpus)
    for fork in installations.forks(context.venv):
        for gpu, outcome in _assess_fork(context.venv, fork, context.gpus).items():
            yield replace(Step.settled("triton.assembler", gpu, outcome), subject=fork.subject(context.venv))


def _default_steps(context: Context) -> Iterator[Step]:
    version = context.venv.version("triton") or "of unknown version"
    for gpu in context.gpus:
        assembler = assess(context.venv, gpu)
        yield Step.settled("triton.assembler", gpu, assembler)
        remedy = compile_remedy(context.venv, gpu, assembler)
        for name, what, run in (
            ("elementwise", "an elementwise kernel", _elementwise),
            ("matmul", "a tensor-core matmul", _matmul),
        ):
            doing = f"Compiling {what} for {gpu.sm} with Triton {version}"
            yield Step(f"triton.{name}", gpu, "compiled", doing, remedy, partial(run, gpu), assembler.evidence)


def gpu_steps(context: Context) -> Iterator[Step]:
    (gpu,) = context.gpus

    def run() -> Outcome:
        if not context.venv.has("torch"):
            return Outcome("Running a kernel and checking its result needs torch, which this venv lacks.", "skip")
        if not context.venv.has("triton"):
            return Outcome("The kernels are written for `import triton`, and this venv has only a fork.", "skip")
        return run_kernels(comparison.gpu_device(gpu))

    yield Step("triton.run", gpu, "ran", f"Running Triton kernels on {gpu.sm}", GPU_REMEDY, run)


def compile_remedy(venv: Venv, gpu: Gpu, assembler: Outcome) -> str:
    """What to do if a Triton compile fails, given what `assess` said."""
    blamed = assembler.remedy if assembler.status == "fail" else None
    return releases.upgrade_needed(venv.version("triton") or "", gpu) or blamed or _OTHER_REMEDY


def assess(venv: Venv, gpu: Gpu) -> Outcome:
    """Which assembler Triton resolves for the GPU, and what is wrong with it."""
    try:
        path = ask_triton.resolved_path(gpu.capability)
    except (RuntimeError, OSError) as error:
        remedy = f"Unset any empty TRITON_PTXAS* environment variable. If there is none: {verdict.REINSTALL}"
        return Outcome(f"Triton finds no ptxas for {gpu.sm}: {error}", "fail", remedy=remedy)
    triton = installations.default(venv)
    assembler = ptxas.measure(path)
    if not assembler:
        return _not_working(triton, path)
    pinned = (name for name, variable in releases.VARIABLES.items() if os.environ.get(variable) == path)
    name = triton.release.slot(gpu) if triton.release else next(pinned, os.path.basename(path))
    return _judge(venv, triton, gpu, name, assembler, ask_triton.accepts(assembler.version))


def _assess_fork(venv: Venv, fork: Installation, gpus: Sequence[Gpu]) -> dict[Gpu, Outcome]:
    """A fork is asked in processes of its own, since two Tritons' native libraries may not load together."""
    try:
        paths = ask_triton.ask_paths(venv.python, fork.module, gpus)
        measured = {path: ptxas.measure(path) for path in set(paths)}
        offered = [assembler.version for assembler in measured.values() if assembler]
        names, accepted = ask_triton.ask(venv.python, fork.module, gpus, offered)
    except child.ChildFailed as error:
        message = f"{fork.title} is a fork of Triton that could not say which ptxas it runs: {error}"
        remedy = f"Unset any empty TRITON_PTXAS* environment variable. If there is none: {verdict.reinstall(fork)}"
        return dict.fromkeys(gpus, Outcome(message, "warn", {"package": fork.distribution}, remedy))
    outcomes = {}
    for gpu, path, name in zip(gpus, paths, names, strict=True):
        if assembler := measured[path]:
            outcomes[gpu] = _judge(venv, fork, gpu, name, assembler, assembler.version in accepted)
        else:
            outcomes[gpu] = _not_working(fork, path)
    return outcomes


def _not_working(triton: Installation, path: str) -> Outcome:
    message = f"{triton.title} resolves {path}, which is not a working ptxas."
    return Outcome(message, "fail", {"package": triton.distribution}, verdict.reinstall(triton))


def _judge(venv: Venv, triton: Installation, gpu: Gpu, name: str, assembler: Assembler, accepted: bool) -> Outcome:
    came_with = PtxasFile(venv, name, triton).measure(()).came_with
    evidence = {
        "package": triton.distribution,
        "triton_version": triton.version,
        "ptxas": assembler.path,
        "ptxas_file": os.path.realpath(assembler.path),
        "ptxas_version": show(assembler.version),
        "bundled_version": show(came_with) or None,
    }
    message = f"{triton.title} uses {name} {show(assembler.version)}."
    if accepted:
        problem = verdict.judge(venv, gpu, assembler, came_with, triton) or verdict.overridden(name, assembler)
    else:
        problem = verdict.refused(assembler)
    if problem:
        return Outcome(f"{message} {problem.message}", problem.status, evidence, problem.remedy)
    return Outcome(message, evidence=evidence)


def _compile(kernel: Any, signature: dict[str, str], constants: dict[str, int], gpu: Gpu) -> str:
    """Compile with no GPU, and return the PTX."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    source = ASTSource(kernel, {**signature, **dict.fromkeys(constants, "constexpr")}, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", gpu.capability, 32))
    cubin.check(compiled.asm["cubin"], gpu)
    return str(compiled.asm["ptx"])


def _elementwise(gpu: Gpu) -> Outcome:
    from imgprobe.probes.triton import kernels as kernels

    _compile(kernels.add, {"x": "*fp32", "y": "*fp32", "out": "*fp32", "n": "i32"}, {"BLOCK": kernels.BLOCK}, gpu)
    return Outcome(f"An elementwise kernel compiles for {gpu.sm}.")


def _matmul(gpu: Gpu) -> Outcome:
    """Triton 3.5.0 compiles simple kernels for sm_103 and aborts only on tensor-core code."""
    from imgprobe.probes.triton import kernels as kernels

    signature = {"a": "*fp16", "b": "*fp16", "out": "*fp32", "n": "i32", "k": "i32"}
    ptx = _compile(kernels.matmul, signature, kernels.TILE, gpu)
    if not re.search(rf"\b{re.escape(gpu.tensor_core)}\.", ptx):
        raise StepFailed(f"the PTX has no {gpu.tensor_core} instruction, so this GPU's tensor cores would go unused")
    return Outcome(f"A matmul compiles for {gpu.sm}, using {gpu.tensor_core}.", evidence={"uses": gpu.tensor_core})


def run_kernels(device: str) -> Outcome:
    """Launch both kernels and compare with torch. Triton's interpreter can run this on the CPU too."""
    import torch

    from imgprobe.probes.triton import kernels as kernels

    torch.manual_seed(0)
    size = 1000  # not a multiple of the block, so that the mask matters
    x, y = torch.randn(size), torch.randn(size)
    total = torch.zeros(size, device=device)
    kernels.add[(-(-size // kernels.BLOCK),)](x.to(device), y.to(device), total, size, BLOCK=kernels.BLOCK)

    m, n, k = 256, 384, 512
    a, b = torch.randn(m, k).half(), torch.randn(k, n).half()
    product = torch.zeros(m, n, device=device)
    grid = (m // kernels.TILE["TILE_M"], n // kernels.TILE["TILE_N"])
    kernels.matmul[grid](a.to(device), b.to(device), product, n, k, **kernels.TILE)

    errors = {
        "elementwise": comparison.compare("the elementwise kernel", total, x + y, 1e-6),
        "matmul": comparison.compare("the matmul", product, a.double() @ b.double(), 1e-3),
    }
    return Outcome("An elementwise kernel and a tensor-core matmul run and match torch.", evidence={"errors": errors})
