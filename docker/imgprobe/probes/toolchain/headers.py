"""The CUDA sources that packages compile at run time find the toolkit's headers."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from imgprobe import versions
from imgprobe.harness.steps import Context, Outcome, StepFailed
from imgprobe.probes.toolchain import nvcc, shipped_sources
from imgprobe.system import toolkit


class ToolkitComponent(NamedTuple):
    """A part of the toolkit that can be installed, or left out, on its own."""

    wheel: str
    extra: str
    """Its name among the extras of the cuda-toolkit package."""
    headers: str


# What every compile needs is left to `toolchain.nvcc`. cuDNN, NCCL and NVSHMEM are not part of a toolkit.
_PARTS = (
    ToolkitComponent("nvidia-cublas", "cublas", "cublas.h cublas_v2.h cublas_api.h cublasLt.h cublasXt.h"),
    ToolkitComponent("nvidia-curand", "curand", "curand.h curand_kernel.h curand_philox4x32_x.h curand_mtgp32_host.h"),
    ToolkitComponent("nvidia-cusparse", "cusparse", "cusparse.h cusparse_v2.h"),
    ToolkitComponent("nvidia-cusolver", "cusolver", "cusolverDn.h cusolverSp.h cusolverMg.h cusolver_common.h"),
    ToolkitComponent("nvidia-cufft", "cufft", "cufft.h cufftXt.h cufftw.h"),
    ToolkitComponent("nvidia-cufile", "cufile", "cufile.h"),
    ToolkitComponent("nvidia-cuda-nvrtc", "nvrtc", "nvrtc.h"),
    ToolkitComponent("nvidia-cuda-cupti", "cupti", "cupti.h"),
    ToolkitComponent("nvidia-cuda-profiler-api", "profiler", "cuda_profiler_api.h cudaProfiler.h"),
    ToolkitComponent("nvidia-nvtx", "nvtx", "nvtx3/nvToolsExt.h nvtx3/nvtx3.hpp"),
    ToolkitComponent("nvidia-nvjitlink", "nvjitlink", "nvJitLink.h"),
    ToolkitComponent("nvidia-nvfatbin", "nvfatbin", "nvFatbin.h"),
    ToolkitComponent("nvidia-nvjpeg", "nvjpeg", "nvjpeg.h"),
    ToolkitComponent("nvidia-nvml-dev", "nvml", "nvml.h"),
    ToolkitComponent("nvidia-npp", "npp", "npp.h nppi.h npps.h nppdefs.h"),
)
_PART_OF = {header: part for part in _PARTS for header in part.headers.split()}
# A package with fewer sources than this has them for one feature, which its users may never call.
_FEWEST_CENTRAL_SOURCES = 3
_CENTRAL_SHARE = 0.4
_PREBUILT_IN = {"flashinfer-python": "flashinfer-jit-cache"}


def outcomes(context: Context) -> Iterator[tuple[str, Outcome]]:
    """Gives a subject and an outcome for each package that lacks a header, and one for all the others."""
    packages = list(shipped_sources.packages())
    if not packages:
        return
    compiler = next(iter(toolkit.programs("nvcc", context.venv)), None)
    if not compiler:
        yield "", Outcome("There is no nvcc, so there are no toolkit headers to look for.", "skip")
        return
    try:
        missing = nvcc.missing_headers(compiler, _PART_OF, context.scratch)
    except (StepFailed, OSError):
        yield "", Outcome("The headers were not looked for, because nvcc does not run. See toolchain.nvcc.", "skip")
        return

    complete = []
    for package in packages:
        needing = package.sources_needing(missing)
        if not needing:
            complete.append(package.name)
        elif package.builds_at_run_time():
            subject = str(package.site / package.sources[0].partition("/")[0])
            yield subject, _lacking(context, compiler, package, needing)
    if complete:
        complete.sort()
        message = f"The CUDA sources of {', '.join(complete)} find the toolkit headers that they include."
        yield "", Outcome(message, evidence={"packages": complete, "nvcc": str(compiler)})


def _lacking(
    context: Context, compiler: Path, package: shipped_sources.ShippedSources, needing: dict[str, list[str]]
) -> Outcome:
    affected = sorted({source for sources in needing.values() for source in sources})
    total = len(package.sources)
    is_built = package.has_native_code or _PREBUILT_IN.get(package.name) in context.venv.packages
    is_central = not is_built and total >= _FEWEST_CENTRAL_SOURCES and len(affected) > total * _CENTRAL_SHARE
    message = (
        f"{package.name} compiles CUDA sources at run time, and {len(affected)} of its {total} will fail to build, "
        f"such as {affected[0]}: {compiler} does not find {', '.join(needing)}."
    )

    release = versions.parse(nvcc.version(compiler))[:2]
    parts = list(dict.fromkeys(_PART_OF[header] for header in needing))
    # NVIDIA's wheels dropped this suffix with CUDA 13.
    suffix = f"-cu{release[0]}" if release and release < (13,) else ""
    wheels = [part.wheel + suffix for part in parts]
    in_wheels = [context.venv.nvidia_files(f"*/include/{header}") for header in needing]
    if any(compiler.samefile(each) for each in context.venv.nvidia_files("*/bin/nvcc")):
        requirement = f"cuda-toolkit[{','.join(part.extra for part in parts)}]=={versions.show(release)}.*"
        remedy = f"Add {' and '.join(wheels)}: uv add '{requirement}'"
    else:
        state = "which this venv has, but outside that toolkit" if all(in_wheels) else "which you can install"
        remedy = (
            f"Name a toolkit that has those headers in CUDA_HOME. They are also in {' and '.join(wheels)}, {state}; "
            "then add the wheel's include folder to CPATH."
        )
    evidence = {"package": package.name, "headers": list(needing), "wheels": wheels, "sources": affected[:20]}
    return Outcome(message, "fail" if is_central else "warn", {**evidence, "nvcc": str(compiler)}, remedy)
