"""NVRTC through ctypes. Compiling needs no GPU and no driver."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from imgprobe.gpus import Gpu, first_torch_with_nvrtc
from imgprobe.harness.steps import StepFailed
from imgprobe.probes.common import cubin
from imgprobe.versions import show


class Nvrtc:
    def __init__(self, path: Path) -> None:
        self.path = path
        # NVRTC opens this by name, and a wheel's folder is on no search path.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
        self._lib = ctypes.CDLL(str(path))
        self._lib.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"

    def compile(
        self, source: str, kernel: str, gpu: Gpu, headers: Mapping[str, str], options: Sequence[str] = ()
    ) -> None:
        """Raise unless the source, with that kernel instantiated, becomes a cubin for the GPU."""
        program = ctypes.c_void_p()
        texts, names = _array(headers.values()), _array(headers)
        self._call(
            "nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"probe.cu", len(headers), texts, names
        )
        try:
            self._call("nvrtcAddNameExpression", program, kernel.encode())
            flags = ["--std=c++17", f"--gpu-architecture={gpu.sm}", *options]
            if self._lib.nvrtcCompileProgram(program, len(flags), _array(flags)):
                raise StepFailed(self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace"))
            cubin.check(self._read(program, "CUBIN"), gpu)
        finally:
            self._lib.nvrtcDestroyProgram(ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *args: object) -> None:
        if code := getattr(self._lib, function)(*args):
            raise StepFailed(f"{function}: {self._lib.nvrtcGetErrorString(code).decode()}")


def remedy(gpu: Gpu) -> str:
    torch = first_torch_with_nvrtc(gpu)
    later = f" On PyPI, torch {show(torch)} and later bring one." if torch else ""
    return f"{gpu.sm} needs the NVRTC of CUDA {show(gpu.first_cuda)} or later.{later}"


def _array(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
