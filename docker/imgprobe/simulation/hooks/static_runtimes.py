"""Leads packages whose CUDA runtime is linked statically to the simulator's runtime instead."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import native

simulator = ctypes.CDLL("libcuda.so.1")
set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)
name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def unreported(function: Callable[..., Any], *args: Any) -> Any:
    """A static runtime tries to start even when it is asked for its version or an error's name, and then answers."""
    simulator.imgtool_set_needs_no_tables(True)
    try:
        return function(*args)
    finally:
        simulator.imgtool_set_needs_no_tables(False)


def redirect_cute_dsl(runtime: Any) -> None:
    """CuTe DSL also ships its runtime's wrappers as an archive, for programs that bring their own CUDA runtime.

    Compiled kernels look in the process for those wrappers before they look in libcute_dsl_runtime.so.
    """
    folders = [Path(library).parent for library in runtime.find_runtime_libraries(enable_tvm_ffi=False)]
    (archive, *_) = (found for folder in folders for found in folder.glob("libcuda_dialect_runtime_static.a"))
    compiler = next(filter(None, map(shutil.which, (os.environ.get("CC", "gcc"), "gcc", "cc", "clang"))))
    with tempfile.NamedTemporaryFile(dir=os.environ["IMGTOOL_SIMULATION"], suffix=".so") as library:
        inputs = ["-Wl,--whole-archive", str(archive), "-Wl,--no-whole-archive"]
        subprocess.run([compiler, "-shared", *inputs, "-o", library.name], check=True, capture_output=True)
        ctypes.CDLL(library.name, os.RTLD_GLOBAL | os.RTLD_LAZY)


def redirect_cuda_bindings(cyruntime: Any) -> None:
    """This module offers the runtime's own functions to the Cython modules that are imported after it."""
    for name, capsule in cyruntime.__pyx_capi__.items():
        if function := getattr(simulator, name, None):
            set_pointer(capsule, function)
        elif name == "cudaRuntimeGetVersion":
            get_version = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_get_pointer(capsule, name_of(capsule)))
            unreported(get_version, ctypes.byref(ctypes.c_int()))


def note_jax(plugin: Any) -> None:
    """JAX looks for the GPU's device files, and takes the CPU in silence when there are none."""
    native.record("not-simulated", "JAX's GPU backend", plugin.__file__)
