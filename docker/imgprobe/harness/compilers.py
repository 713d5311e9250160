"""One small kernel for each package that compiles at run time. Adding one is adding an entry.

An entry takes the package's own path to its compiler, with the GPU that it sees. It need not launch the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from imgprobe import declarations
from imgprobe.declarations import Compiler, Declarations
from imgprobe.system import toolkit
from imgprobe.system.venvs import Venv

TORCH_EXTENSION = Compiler(
    "torch-extension",
    "torch",
    """
import pathlib, unittest
from torch.utils import cpp_extension
if not cpp_extension.CUDA_HOME or not cpp_extension.is_ninja_available():
    raise unittest.SkipTest("torch builds extensions only with ninja, and with a toolkit in CUDA_HOME or on PATH.")
source = pathlib.Path(__file__).with_suffix(".cu")
source.write_text('''
__global__ void twice(float *x) { x[threadIdx.x] *= 2; }
extern "C" void launch(float *x) { twice<<<1, 32>>>(x); }
''')
cpp_extension.load("imgprobe_extension", [str(source)], is_python_module=False)
""",
    "Name a whole toolkit of torch's own CUDA release in CUDA_HOME, and a g++ that it accepts in CXX.",
)
_DEEPSPEED = Compiler(
    "deepspeed",
    "deepspeed",
    """
import pathlib
from deepspeed.ops.op_builder import FusedAdamBuilder
# FusedAdam's own sources take minutes. These are built with its flags.
kernel, binding = (pathlib.Path(__file__).with_name(name) for name in ("kernel.cu", "binding.cpp"))
kernel.write_text("__global__ void twice(float *x) { x[threadIdx.x] *= 2; }")
binding.write_text('''
#include <Python.h>
#include <c10/util/intrusive_ptr.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fused_adam"};
PyMODINIT_FUNC PyInit_fused_adam() { return PyModule_Create(&definition); }
''')
builder = FusedAdamBuilder()
builder.sources = lambda: [str(binding), str(kernel)]
builder.load(verbose=False)
""",
    "Use a later DeepSpeed, since each release passes its own flags for the GPU and for torch's headers.",
)
_FLASHINFER = Compiler(
    "flashinfer",
    "flashinfer-python",
    """
import importlib.util, pathlib, unittest
from flashinfer.jit import gen_jit_spec
if importlib.util.find_spec("flashinfer_jit_cache"):
    raise unittest.SkipTest("flashinfer-jit-cache has its kernels already built.")
source = pathlib.Path(__file__).with_suffix(".cu")
# FlashInfer's sampling, normalisation and GEMM kernels all include cuRAND's header.
source.write_text('''
#include <cuda_bf16.h>
#include <curand.h>
__global__ void twice(__nv_bfloat16 *x) { x[threadIdx.x] += x[threadIdx.x]; }
extern "C" void launch(__nv_bfloat16 *x) { twice<<<1, 32>>>(x); }
''')
gen_jit_spec("imgprobe_kernel", [source]).build_and_load()
""",
    "Name a whole toolkit in CUDA_HOME, or install flashinfer-jit-cache, which has the kernels already built.",
)
_CUTE_DSL = Compiler(
    "cute-dsl",
    "nvidia-cutlass-dsl",
    """
import cutlass, cutlass.cute as cute
@cute.kernel
def show(x: cutlass.Int32):
    cute.printf(x)
@cute.jit
def launch(x: cutlass.Int32):
    show(x).launch(grid=(1, 1, 1), block=(32, 1, 1))
cute.compile(launch, cutlass.Int32(1))
""",
    "Use a release of nvidia-cutlass-dsl that knows this GPU, with all of its -libs packages in that release.",
)
_FLASH_ATTENTION_4 = Compiler(
    "flash-attention-4",
    "flash-attn-4",
    """
import unittest, torch
from torch._subclasses.fake_tensor import FakeTensorMode
from flash_attn.cute import flash_attn_func
major, _ = torch.cuda.get_device_capability()
if major not in (9, 10, 11):
    raise unittest.SkipTest("its releases differ in their support for this GPU.")
# With fake tensors it compiles and does not launch. Only Blackwell's kernel can split the keys.
with FakeTensorMode():
    q, k = (torch.empty(1, length, 8, 64, device="cuda", dtype=torch.bfloat16) for length in (128, 8192))
    flash_attn_func(q, k, k, num_splits=1 if major == 9 else 4)
""",
    "Choose releases of flash-attn-4, nvidia-cutlass-dsl and quack-kernels that work together, such as the newest.",
)
_CUTILE = Compiler(
    "cutile",
    "cuda-tile",
    """
import io, torch, cuda.tile as ct
from cuda.tile.compilation import CallingConvention, KernelSignature, export_kernel
@ct.kernel
def twice(x):
    ct.store(x, index=(0,), tile=ct.load(x, index=(0,), shape=(32,)) * 2)
arguments = (torch.empty(32, device="cuda"),)
signature = KernelSignature.from_kernel_args(twice, arguments, CallingConvention.cutile_python_v1())
sm = "sm_%d%d" % torch.cuda.get_device_capability()
export_kernel(twice, [signature], io.BytesIO(), gpu_code=sm, output_format="cubin")
""",
    "Install nvidia-cuda-tileiras, -nvcc and nvidia-nvvm in one release that knows this GPU. sm_90 needs 13.3.",
)
# It compiles nothing, but it chooses among its builds only when it sees a GPU, and imports even if it has none.
_BITSANDBYTES = Compiler(
    "bitsandbytes",
    "bitsandbytes",
    """
import torch
from bitsandbytes.cextension import lib
if not lib or not lib.compiled_with_cuda:
    raise RuntimeError(f"it has no library that loads with torch's CUDA {torch.version.cuda}")
""",
    "Use a release of bitsandbytes that has a library for that CUDA, or name an earlier one in BNB_CUDA_VERSION.",
)
BUILT_IN = (TORCH_EXTENSION, _DEEPSPEED, _FLASHINFER, _CUTE_DSL, _FLASH_ATTENTION_4, _CUTILE, _BITSANDBYTES)


def of_venv(venv: Venv, declared: Declarations) -> list[Compiler]:
    """A project's entry replaces the built-in one of its name."""
    built_in: Sequence[Compiler] = BUILT_IN if venv.has("torch") else ()
    entries = {each.name: each for each in (*built_in, *declared.compilers)}
    chosen = [each for each in entries.values() if each.package in venv.packages and not declared.skips(each.package)]
    return [each for each in chosen if each != TORCH_EXTENSION or toolkit.programs("nvcc", venv)]


def options(chosen: Sequence[Compiler], declared: Declarations) -> dict[str, Any]:
    """Returns the options of a task that builds with these."""
    return {"compilers": [asdict(each) for each in chosen], "declarations": declarations.to_json(declared)}
