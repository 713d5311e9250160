"""Compiles Transformer Engine's NVRTC kernels with no GPU, from the sources that its library carries as strings."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from imgprobe import versions
from imgprobe.binaries.elf import ByteSource, Elf
from imgprobe.gpus import Gpu
from imgprobe.harness.steps import Outcome, StepFailed
from imgprobe.probes.common.nvrtc import Nvrtc
from imgprobe.system import toolkit
from imgprobe.system.venvs import Venv

# The names below are private to TE. They were read from this release, and compile with it.
_KNOWN_RELEASE = (2, 21)
_HEADERS = {
    "utils.cuh": "utils_cuh",
    "util/math.h": "util_math_h",
    "kernel_params.h": "normalization_kernel_params_h",
    "kernel_traits.h": "normalization_kernel_traits_h",
    "ln_fwd_kernels.cuh": "normalization_layernorm_ln_fwd_kernels_cuh",
    "ln_bwd_kernels.cuh": "normalization_layernorm_ln_bwd_kernels_cuh",
    "rmsnorm_fwd_kernels.cuh": "normalization_rmsnorm_rmsnorm_fwd_kernels_cuh",
}
_TILE = {"LOAD_SIZE": "8", "STORE_SIZE": "8", "WARPS_PER_TILE": "4", "BLOCK_SIZE": "128"}
_NORM = "::transformer_engine::normalization::"
_TRAITS = f"{_NORM}Kernel_traits<{_NORM}bf16,{_NORM}bf16,{_NORM}bf16,{_NORM}fp32,uint32_t,1024,1,4,1,16>"
# Needs the same NVRTC and the same CUDA headers as TE's own.
_STAND_IN = """
#include <cuda_bf16.h>
#include <cuda_fp8.h>
__global__ void cast(const __nv_bfloat16 *x, __nv_fp8_e4m3 *y) { y[threadIdx.x] = __nv_fp8_e4m3(x[threadIdx.x]); }
"""


@dataclass(frozen=True)
class _Kernel:
    symbol: str
    function: str
    blanks: dict[str, str] = field(default_factory=dict)


_KERNELS = {
    "transpose": _Kernel(
        "transpose_rtc_transpose_cu", "transpose_optimized_kernel", {"TYPE": "__nv_fp8_e4m3", **_TILE}
    ),
    "cast_transpose": _Kernel(
        "transpose_rtc_cast_transpose_cu",
        "cast_transpose_optimized_kernel",
        {"ITYPE": "nv_bfloat16", "OTYPE": "__nv_fp8_e4m3", **_TILE},
    ),
    "layernorm_fwd": _Kernel("normalization_layernorm_rtc_ln_fwd_kernel_cu", f"&{_NORM}ln_fwd_tuned_kernel<{_TRAITS}>"),
    "layernorm_bwd": _Kernel("normalization_layernorm_rtc_ln_bwd_kernel_cu", f"&{_NORM}ln_bwd_tuned_kernel<{_TRAITS}>"),
    "rmsnorm_fwd": _Kernel(
        "normalization_rmsnorm_rtc_rmsnorm_fwd_kernel_cu", f"&{_NORM}rmsnorm_fwd_tuned_kernel<{_TRAITS}>"
    ),
}


def _loaded(name: str) -> Path:
    """The file that this process really loaded for a library. TE may have preferred a toolkit's to the wheel's."""
    if match := re.search(rf" (/.*/{re.escape(name)}[.0-9]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE):
        return Path(match[1])
    raise StepFailed(f"importing TE did not load {name}")


@functools.cache
def _sources() -> dict[str, str]:
    """By the ends of their symbols' names. Empty if the library is stripped."""
    found = {}
    with _loaded("libtransformer_engine.so").open("rb") as file:
        elf = Elf(ByteSource.of_file(file.fileno()))
        for name, _, index, address, size in elf.symbols(dynamic=False):
            if size and index < len(elf.sections) and (match := re.search(rb"string_code_([a-z0-9_]+)", name)):
                section = elf.sections[index]
                found[match[1].decode()] = (
                    elf.contents(section).read(address - section.address, size).rstrip(b"\0").decode()
                )
    return found


def _include_folder(venv: Venv) -> Path:
    """TE's own order. On a GPU, importing it sets the first variable to the wheels' headers if that is unset."""
    first, *later = (os.environ.get(name) for name in ("NVTE_CUDA_INCLUDE_DIR", "CUDA_HOME", "CUDA_DIR"))
    wheels = [path.parent for path in venv.nvidia_files("*/include/cuda_runtime.h")]
    for place in filter(None, (first, *wheels, *later, toolkit.DEFAULT_HOME)):
        for folder in (Path(place), Path(place, "include")):
            if (folder / "cuda_runtime.h").is_file():
                return folder
    raise StepFailed("cuda_runtime.h is in none of the places that TE searches")


def compile_kernels(venv: Venv, gpu: Gpu) -> Outcome:
    nvrtc, sources, include = Nvrtc(_loaded("libnvrtc.so")), _sources(), _include_folder(venv)
    headers = {name: sources[symbol] for name, symbol in _HEADERS.items() if symbol in sources}
    known = versions.parse(venv.version("transformer_engine") or "")[:2] == _KNOWN_RELEASE
    compiled, unfit = [], []
    for name, kernel in _KERNELS.items():
        if source := sources.get(kernel.symbol):
            for blank, value in kernel.blanks.items():
                source = source.replace(f"__{blank}__", value)
            try:
                nvrtc.compile(source, kernel.function, gpu, headers, [f"-I{include}"])
                compiled.append(name)
            except StepFailed:
                if known:
                    raise
                unfit.append(name)

    evidence = {"nvrtc": str(nvrtc.path), "nvrtc_version": nvrtc.version, "include": str(include), "kernels": compiled}
    if compiled and not unfit:
        message = f"{len(compiled)} of TE's NVRTC kernels compile for {gpu.sm} with NVRTC {nvrtc.version}."
        return Outcome(message, evidence=evidence)
    nvrtc.compile(_STAND_IN, "cast", gpu, {}, [f"-I{include}"])
    return Outcome(
        f"This TE's layout differs, so {', '.join(unfit) or 'its own kernels'} could not be compiled apart from it. "
        f"A stand-in that needs the same NVRTC and headers compiles for {gpu.sm}.",
        "warn",
        evidence,
        "Verify on a GPU, where TE compiles them itself.",
    )
