"""The compilers that libraries call at run time: the C compiler, nvcc, NVRTC and torch.compile."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from imgprobe import declarations
from imgprobe.gpus import Gpu
from imgprobe.harness.steps import Context, Outcome, Step, StepFailed, cause_of
from imgprobe.probes.common import cubin, nvrtc
from imgprobe.probes.imports.project_code import ProjectCode
from imgprobe.probes.toolchain import builds, headers, nvcc, shipped_sources, torch_compile
from imgprobe.system import toolkit
from imgprobe.versions import show

_EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }
"""
_NVCC_KERNEL = """
#include <cuda_bf16.h>
#include <cuda/std/cstdint>
__global__ void twice(__nv_bfloat16 *x) { cuda::std::uint32_t i = threadIdx.x; x[i] = __hadd(x[i], x[i]); }
void launch(__nv_bfloat16 *x) { twice<<<1, 32>>>(x); }
"""
_NVRTC_KERNEL = "__global__ void twice(float *x) { x[threadIdx.x] *= 2; }"


def steps(context: Context) -> Iterator[Step]:
    remedy = "Install a C compiler and this Python's headers (on Debian: gcc, libc6-dev and python3-dev)."
    yield Step("toolchain.cc", None, "compiled", "Compiling a Python extension", remedy, partial(_cc, context))
    for gpu in context.gpus:
        remedy = (
            f"Install g++ and a whole toolkit of CUDA {show(gpu.first_cuda)} or later, and name it in CUDA_HOME. "
            "From wheels that is cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]."
        )
        doing = f"Compiling for {gpu.sm} with"
        yield Step("toolchain.nvcc", gpu, "compiled", f"{doing} nvcc", remedy, partial(_nvcc, context, gpu))
        yield Step(
            "toolchain.nvrtc", gpu, "compiled", f"{doing} NVRTC", nvrtc.remedy(gpu), partial(_nvrtc, context, gpu)
        )
    for subject, outcome in headers.outcomes(context):
        yield replace(Step.settled("toolchain.headers", None, outcome), subject=subject)
    if context.venv.has("torch"):
        run = partial(torch_compile.on_cpu, context.venv)
        yield Step(torch_compile.ID, None, "ran", "Running torch.compile", torch_compile.REMEDY, run)


def gpu_steps(context: Context) -> Iterator[Step]:
    (gpu,) = context.gpus
    remedy = f"See the `triton` findings first, since torch.compile makes Triton kernels. {torch_compile.REMEDY}"
    run = partial(torch_compile.on_gpu, context.venv, gpu)
    yield Step(torch_compile.ID, gpu, "ran", f"Running torch.compile on {gpu.sm}", remedy, run)
    yield from builds.steps(context)


def _cc(context: Context) -> Outcome:
    """Triton builds its launcher this way on a GPU, with the compiler and the headers that it finds this way."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        raise StepFailed("CC is unset, and neither gcc nor clang is on PATH")
    source = context.scratch / "probe.c"
    source.write_text(_EXTENSION)
    # Debian's system Python names a scheme whose include folder does not exist.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    include = sysconfig.get_path("include", scheme)
    nvcc.run(compiler, source, "-shared", "-fPIC", f"-I{include}", "-o", source.with_suffix(".so"))
    return Outcome(f"{compiler} builds an extension with Python.h.", evidence={"cc": compiler, "include": include})


def _nvcc(context: Context, gpu: Gpu) -> Outcome:
    home = os.environ.get("CUDA_HOME")
    if home and not Path(home, "bin", "nvcc").is_file():
        raise StepFailed(f"CUDA_HOME is {home}, which has no bin/nvcc")
    compiler = next(iter(toolkit.programs("nvcc", context.venv)), None)
    if not compiler:
        return Outcome("There is no nvcc. Only packages that compile CUDA C++ at run time need one.", "skip")
    folder = context.scratch / gpu.sm
    folder.mkdir()
    source = folder / "probe.cu"
    source.write_text(_NVCC_KERNEL)
    try:
        nvcc.run(compiler, "-c", source, f"-arch={gpu.sm}", "--keep", "--keep-dir", folder, "-o", folder / "probe.o")
    except StepFailed as error:
        if _serves_only_tileiras(context, compiler):
            message = (
                f"nvcc {nvcc.version(compiler)} is here for cuTile's tileiras, which does not run it, and nothing else "
                f"here was seen to. It cannot compile CUDA C++ for {gpu.sm}: {cause_of(error)}"
            )
            remedy = (
                "To build CUDA C++ too, name a whole toolkit in CUDA_HOME. Keep these wheels at tileiras's release."
            )
            return Outcome(message, "warn", {"nvcc": str(compiler)}, remedy)
        error.remedy = nvcc.mismatch_remedy(compiler, str(error), context.venv, folder)
        raise
    cubin.check(b"".join(path.read_bytes() for path in folder.glob("*.cubin")), gpu)
    shutil.rmtree(folder)
    version = nvcc.version(compiler)
    evidence = {"nvcc": str(compiler), "nvcc_version": version}
    return Outcome(f"nvcc {version} compiles for {gpu.sm}.", evidence=evidence)


def _serves_only_tileiras(context: Context, compiler: Path) -> bool:
    """tileiras needs the ptxas of nvcc's wheel, in its own release, whatever the release of torch's headers."""
    in_wheel = any(compiler.samefile(each) for each in context.venv.nvidia_files("*/bin/nvcc"))
    if not in_wheel or "nvidia-cuda-tileiras" not in context.venv.packages:
        return False
    code = ProjectCode(declarations.parse(context.options["declarations"]))
    builders = (package for package in shipped_sources.packages() if package.builds_at_run_time())
    return not code.uses("torch.utils.cpp_extension") and not any(builders)


def _nvrtc(context: Context, gpu: Gpu) -> Outcome:
    # The wheel's comes first, since that is the one which torch loads.
    found = context.venv.nvidia_files("*/lib/libnvrtc.so.*")
    found += [path for home in toolkit.homes() for path in sorted(home.glob("lib*/libnvrtc.so.*"))]
    if not found:
        return Outcome("There is no NVRTC in the venv or in a toolkit.", "skip")
    library = nvrtc.Nvrtc(found[0])
    evidence = {"nvrtc": str(library.path), "nvrtc_version": library.version}
    try:
        library.compile(_NVRTC_KERNEL, "twice", gpu, {})
    except StepFailed as error:
        return Outcome(f"NVRTC {library.version} cannot compile for {gpu.sm}: {str(error).strip()}", "fail", evidence)
    return Outcome(f"NVRTC {library.version} compiles for {gpu.sm}.", evidence=evidence)
