"""CuPy and cuda-bindings, which each link the CUDA runtime statically."""

import os
import sys
import unittest

os.environ["CUPY_CACHE_DIR"] = sys.argv[1]
import cupy
from cuda.bindings import driver, runtime

raises = unittest.TestCase().assertRaises

assert runtime.cudaGetDeviceProperties(0)[1].multiProcessorCount == 132
assert runtime.cudaRuntimeGetVersion()[1] >= 13000
assert runtime.cudaMalloc(2**40)[0] == runtime.cudaGetLastError()[0] == runtime.cudaError_t.cudaErrorMemoryAllocation
error, context = driver.cuCtxCreate(None, 0, 0)
assert not error
assert not driver.cuCtxDestroy(context)[0]

assert cupy.cuda.runtime.getDeviceProperties(0)["maxThreadsDim"] == (1024, 1024, 64)
values = cupy.asarray([1, 2], dtype="float32")
assert values.get().tolist() == [1, 2]
with raises(cupy.cuda.memory.OutOfMemoryError):
    cupy.empty(2**40, "int8")
kernel = cupy.RawKernel('extern "C" __global__ void scale(float *x) { x[0] *= 2; }', "scale")
with raises(cupy.cuda.driver.CUDADriverError):
    kernel((1,), (2048,), (values,))
with cupy.cuda.Stream(non_blocking=True) as stream:
    began = stream.record()
    (values * values).sum()
    stream.begin_capture()
    kernel((1,), (32,), (values,))
    stream.end_capture().launch()
    stream.wait_event(began)
    assert cupy.cuda.get_elapsed_time(began, stream.record()) >= 0
