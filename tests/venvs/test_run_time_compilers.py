"""torch.compile, the headers of packages' CUDA sources, a mixed toolkit, and Triton's search for the driver."""

import pytest

from helpers import imgtool, run, tiny_wheel, write_files
from imgprobe.probes.toolchain.shipped_sources import certain_includes

TOOLKIT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.2.2"
BUILDER = "from torch.utils.cpp_extension import load\n"
NO_TOOLKIT = {"CUDA_HOME": None, "CUDA_PATH": None, "CPATH": None}


def verify(venv, probe, **env):
    flags = ["--arch=9.0", f"--probe={probe}", "--json"]
    return imgtool("verify", "--venv", venv, *flags, env={**NO_TOOLKIT, "CUDA_VISIBLE_DEVICES": "", **env})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('#pragma once\n  #  include <a.h> // b.h\n#include "c/d.h"', ["a.h", "c/d.h"]),
        ("#ifndef GUARD\n#define GUARD\n#include <a.h>\n#endif", ["a.h"]),
        ("#ifdef WITH_RANDOM\n#include <a.h>\n#else\n#include <b.h>\n#endif\n#include <c.h>", ["c.h"]),
        ("#ifndef NO_RANDOM\n#include <a.h>\n#endif", []),
        ("#ifdef __HIP_PLATFORM_AMD__\n#include <a.h>\n#else\n#include <b.h>\n#endif", ["b.h"]),
        ("#if !defined(USE_ROCM)\n#include <a.h>\n#if X\n#include <b.h>\n#endif\n#endif", ["a.h"]),
        ("#if !defined(USE_ROCM) && X\n#include <a.h>\n#endif", []),
        ("/*\n#include <a.h>\n*/\n// #include <b.h>\n#endif\n#else", []),
    ],
)
def test_only_includes_that_every_cuda_build_reads_count(text, expected):
    assert list(certain_includes(text)) == expected


@pytest.mark.wheels
def test_a_missing_header_names_the_package_and_the_wheel_that_fixes_it(make_venv, uv, tmp_path):
    needs = "#include <curand.h>\n#include <curand_kernel.h>\n"
    packages = {
        "central": {"jit.py": BUILDER, "include/rng.h": needs, **{f"src/{n}.cu": '#include "rng.h"' for n in "abc"}},
        "one_op": {"jit.py": BUILDER, "a.cu": needs, "b.cu": "", "c.cu": ""},
        "nearly_half": {"jit.py": BUILDER, **{f"{n}.cu": needs * (n in "abc") for n in "abcdefg"}},
        "prebuilt": {"__init__.py": "", "setup.py": BUILDER, **{f"{n}.cu": needs for n in "abc"}},
        "vendors": {"jit.py": BUILDER, "a.cu": "", "cutlass/tools/b.cu": needs, "include/unused.h": needs},
        "own_copy": {"jit.py": BUILDER, "a.cu": "#include <curand.h>", "include/curand.h": ""},
    }
    wheels = [
        tiny_wheel(tmp_path / "wheels", name, files={f"{name}/{path}": text for path, text in files.items()})
        for name, files in packages.items()
    ]
    venv = make_venv(TOOLKIT, *wheels)
    result = verify(venv, "toolchain")
    problems = {f["evidence"]["package"]: f for f in result.findings("toolchain.headers") if f["status"] != "pass"}
    assert {name: f["status"] for name, f in problems.items()} == {
        "central": "fail",
        "nearly-half": "fail",
        "one-op": "warn",
    }
    assert "curand.h, curand_kernel.h" in problems["central"]["message"]
    assert problems["central"]["remedy"] == "Add nvidia-curand: uv add 'cuda-toolkit[curand]==13.2.*'"
    assert result.finding("toolchain.headers", status="pass")["evidence"]["packages"] == ["own-copy", "vendors"]

    uv("pip", "install", "--python", venv, "cuda-toolkit[curand]==13.2.2")
    assert len(verify(venv, "toolchain").finding("toolchain.headers", status="pass")["evidence"]["packages"]) == 6


@pytest.mark.wheels
@pytest.mark.parametrize(
    ("toolkit", "stray", "words"),
    [
        ("13.2.2", "nvidia-cuda-runtime==13.0.96", ["nvcc is 13.2.", "headers are CUDA 13.0's", "==13.0.*"]),
        ("13.0.2", "nvidia-nvvm==13.2.86", ["nvcc is 13.0.", "nvidia-nvvm is 13.2.86", "==13.0.*"]),
    ],
)
def test_a_toolkit_of_two_releases_is_told_to_align_them(make_venv, uv, toolkit, stray, words):
    venv = make_venv(TOOLKIT.replace("13.2.2", toolkit))
    uv("pip", "install", "--python", venv, "--no-deps", stray)
    remedy = verify(venv, "toolchain").finding("toolchain.nvcc", status="fail")["remedy"]
    assert [word for word in words if word not in remedy] == []


@pytest.mark.wheels
def test_an_nvcc_that_only_came_with_tileiras_need_not_compile(make_venv, uv, tmp_path):
    venv = make_venv(TOOLKIT, tiny_wheel(tmp_path, "nvidia-cuda-tileiras"))
    uv("pip", "install", "--python", venv, "--no-deps", "nvidia-cuda-runtime==13.0.96")
    result = verify(venv, "toolchain")
    assert (result.status, result.finding("toolchain.nvcc")["status"]) == (0, "warn")
    uv("pip", "install", "--python", venv, tiny_wheel(tmp_path, "jit", files={"jit/a.py": BUILDER, "jit/a.cu": ""}))
    assert verify(venv, "toolchain").failures() == {("toolchain.nvcc", "9.0")}


TORCH = """
import os, types

__version__ = "2.9.1"
compiler = types.SimpleNamespace(is_compiling=lambda: os.environ["FAULT"] != "eager")

class Tensor(float):
    shape = ()
    to = detach = cpu = double = max = lambda self, *arguments: self
    def abs(self): return Tensor(abs(self))
    def __matmul__(self, other): return Tensor(self * other)
    def __sub__(self, other): return Tensor(float(self) - other)

class InvalidCxxCompiler(RuntimeError): pass

def manual_seed(seed): pass
def randn(*shape): return Tensor(2)

def compile(function, **options):
    fault = os.environ["FAULT"]
    if fault == "python":
        raise RuntimeError("torch.compile is not supported on Python 3.14+")
    def compiled(x, y):
        if fault == "no-c++":
            raise InvalidCxxCompiler("No working C++ compiler found")
        return function(x, Tensor(3) if fault == "wrong" else y)
    return compiled
"""


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("none", "pass", "dynamo and inductor"),
        ("python", "fail", "not supported on Python 3.14+ Use an earlier Python"),
        ("eager", "fail", "fell back to eager"),
        ("wrong", "fail", "differs from the reference"),
        ("no-c++", "skip", "needs a C++ compiler"),
    ],
)
def test_torch_compile_with_a_stand_in_torch(make_venv, tmp_path, fault, status, words):
    venv = make_venv(tiny_wheel(tmp_path / "wheels", "torch", "2.9.1", files={"torch/__init__.py": TORCH}))
    # A CUDA_HOME with no nvcc keeps the other steps short.
    result = verify(venv, "toolchain", FAULT=fault, CUDA_HOME=tmp_path)
    finding = result.finding("toolchain.torch-compile", arch=None, status=status)
    assert words in f"{finding['message']} {finding['remedy']}"
    assert result.finding("toolchain.torch-compile", arch="9.0")["status"] == "skip"


@pytest.mark.wheels
def test_a_driver_that_loads_but_that_triton_cannot_find_is_a_failure(make_venv, tmp_path):
    if "libcuda.so.1" in run("/sbin/ldconfig", "-p").stdout:
        pytest.skip("this machine has a real driver in the loader's cache")
    source = "int cuInit(int flags) { return 100; } int cuGetErrorString(int code, char **text) { return 0; }"
    folder = write_files(tmp_path / "driver", {"driver.c": source})
    driver = folder / "libcuda.so.1"
    run("gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", folder / "driver.c", "-o", driver, check=True)
    venv = make_venv("triton==3.5.1")
    # Like a file in one of the loader's default folders, a preloaded one loads by name and is in no cache.
    env = {"LD_PRELOAD": driver, "LD_LIBRARY_PATH": None}
    remedy = verify(venv, "triton", **env).finding("triton.driver", status="fail")["remedy"]
    assert f"TRITON_LIBCUDA_PATH={folder}" in remedy
    assert verify(venv, "triton", **env, TRITON_LIBCUDA_PATH=folder).finding("triton.driver")["status"] == "pass"
