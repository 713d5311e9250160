"""A few calls of the CUDA driver, for small programs that stand in for a job."""

PRELUDE = """
import ctypes, os, sys
from ctypes import byref, c_int, c_size_t, c_void_p
cuda = ctypes.CDLL("libcuda.so.1")

def check(error):
    if error:
        cuda.cuGetErrorString(error, byref(said := ctypes.c_char_p()))
        raise RuntimeError(said.value.decode())

def launch(threads=1, shared=0, target=b"sm_80"):
    check(cuda.cuModuleLoadData(byref(module := c_void_p()), b".target " + target))
    check(cuda.cuModuleGetFunction(byref(kernel := c_void_p()), module, b"scale"))
    check(cuda.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, shared, None, None, None))

def allocate(size):
    check(cuda.cuMemAlloc_v2(byref(pointer := c_void_p()), c_size_t(size)))
    return pointer

def read_device():
    check(cuda.cuMemcpyDtoH_v2(byref(c_int()), allocate(4), c_size_t(4)))

def capture():
    check(cuda.cuStreamCreate(byref(stream := c_void_p()), 1))
    check(cuda.cuStreamBeginCapture_v2(stream, 0))
    return stream
"""
