"""Leads packages whose CUDA runtime is linked statically to the simulator's runtime instead."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

_simulator = ctypes.CDLL("libcuda.so.1")
_set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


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
        if function := getattr(_simulator, name, None):
            _set_pointer(capsule, function)
