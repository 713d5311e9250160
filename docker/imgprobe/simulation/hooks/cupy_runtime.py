"""Replaces CuPy's wrappers of the CUDA runtime, which it links statically, by ones that call the simulator.

Python code finds a wrapper in the module. CuPy's own Cython code finds it in a capsule, whose name is its C signature.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_ssize_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from .static_runtimes import name_of, set_pointer, simulator, unreported

# Each of these takes the same arguments as the runtime's function of that name, which may give one result before them.
_ALIKE = """
    getDevice getDeviceCount setDevice driverGetVersion memcpy memcpyAsync memcpyPeerAsync memcpy2D memcpy2DAsync memset
    memsetAsync memPoolTrimTo malloc mallocAsync mallocFromPoolAsync hostAlloc hostRegister hostUnregister free
    freeAsync freeHost deviceSynchronize deviceGetAttribute deviceCanAccessPeer deviceGetLimit deviceSetLimit
    deviceGetMemPool deviceGetDefaultMemPool deviceSetMemPool streamCreate streamCreateWithFlags
    streamCreateWithPriority streamDestroy streamSynchronize eventCreate eventCreateWithFlags eventDestroy eventRecord
    eventSynchronize graphLaunch graphUpload graphDestroy graphExecDestroy profilerStart profilerStop
"""
# The result of each of these comes after its arguments.
_RESULT_LAST = "streamEndCapture streamIsCapturing streamGetFlags streamGetPriority"
_NUMBERS = {"int": c_int, "unsigned int": c_uint, "cudaMemcpyKind": c_int, "size_t": c_size_t, "intptr_t": c_ssize_t}

_callback = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_bool, c_ssize_t)(("imgtool_callback", simulator))
# C holds the addresses of these.
_kept: list[object] = []


class _PointerAttributes(ctypes.Structure):
    _fields_ = (("type", c_int), ("device", c_int), ("on_device", c_size_t), ("on_host", c_size_t), ("_", c_size_t * 8))


class _Wrappers:
    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime

    def call(self, name: str, *args: Any) -> None:
        function = getattr(simulator, f"cuda{name[0].upper()}{name[1:]}")
        if status := function(*(c_void_p(int(each)) if hasattr(each, "__index__") else each for each in args)):
            simulator.cudaGetLastError()
            raise unreported(self._runtime.CUDARuntimeError, status)

    def ask(self, name: str, kind: Any, *args: Any) -> Any:
        result = kind()
        self.call(name, *((*args, byref(result)) if name in _RESULT_LAST.split() else (byref(result), *args)))
        return result.value

    def memory(self) -> tuple[int, int]:
        self.call("memGetInfo", byref(free := c_size_t()), byref(total := c_size_t()))
        return free.value, total.value

    def bus(self, device: int) -> str:
        self.call("deviceGetPCIBusId", text := ctypes.create_string_buffer(16), 16, device)
        return text.value.decode()

    def pointer(self, address: int) -> Any:
        self.call("pointerGetAttributes", byref(found := _PointerAttributes()), address)
        return self._runtime.PointerAttributes(found.device, found.on_device, found.on_host, found.type)

    def properties(self, device: int) -> dict[str, Any]:
        """cudaDeviceProp begins with the name and the UUID."""
        self.call("getDeviceProperties", start := ctypes.create_string_buffer(2048), device)
        found = {"name": start.value, "uuid": start.raw[256:272], "totalGlobalMem": self.memory()[1]}
        for field, attribute in json.loads(Path(os.environ["IMGTOOL_SIMULATION"], "properties").read_text()).items():
            name, is_list, _ = field.partition("[")
            value = self.ask("deviceGetAttribute", c_int, attribute, device)
            found[name] = (*found.get(name, ()), value) if is_list else value  # type: ignore[misc]
        return found

    def unlike_the_runtimes(self) -> dict[str, Callable[..., Any]]:
        version = unreported(self._runtime.runtimeGetVersion)
        return {
            "_ensure_context": lambda: None,
            "_getCUDAMajorVersion": lambda: version // 1000,
            "_deviceEnsurePeerAccess": lambda peer: self.call("deviceEnablePeerAccess", peer, 0),
            "deviceEnablePeerAccess": lambda peer: self.call("deviceEnablePeerAccess", peer, 0),
            "deviceGetPCIBusId": self.bus,
            "eventQuery": lambda event: simulator.cudaEventQuery(c_void_p(event)),
            "getDeviceProperties": self.properties,
            "graphInstantiate": lambda graph: self.ask("graphInstantiateWithFlags", c_size_t, graph, 0),
            "mallocManaged": lambda size, flags=1: self.ask("mallocManaged", c_size_t, size, flags),
            "memGetInfo": self.memory,
            "memcpyPeer": lambda *args: self.call("memcpyPeerAsync", *args, 0),
            "pointerGetAttributes": self.pointer,
            "pointerGetMemoryType": lambda address: self.pointer(address).type,
            "runtimeGetVersion": lambda: version,
            "streamBeginCapture": lambda stream, mode=2: self.call("streamBeginCapture", stream, mode),
            "streamQuery": lambda stream: simulator.cudaStreamQuery(c_void_p(stream)),
            "streamWaitEvent": lambda stream, event, flags=0: self.call("streamWaitEvent", stream, event, flags),
        }


def _for_cython(function: Callable[..., Any], result: str, parameters: list[str]) -> int:
    """Cython adds a flag of its own to the parameters, and then a pointer to the optional ones, after their count."""
    kinds = [_NUMBERS[each] for each in parameters if each != "void" and "__pyx_" not in each]
    has_optional = "__pyx_optional_args" in parameters[-1]

    def unpack(address: int) -> Any:
        words = (c_size_t * len(parameters)).from_address(address)
        args = [kind(word).value for kind, word in zip(kinds, words, strict=False)]
        if has_optional and words[-1]:
            count, value = (c_int * 2).from_address(words[-1])
            args += [value][:count]
        return function(*args)

    _kept.append(unpack)
    return int(_callback(unpack, result.endswith("*"), 0 if result in ("intptr_t", "unsigned int") else -1))


def redirect(runtime: Any) -> None:
    # CuPy's prebuilt CUB has a runtime of its own. Without it, CuPy compiles its reductions.
    os.environ["CUPY_ACCELERATORS"] = ""
    wrappers = _Wrappers(runtime)
    functions = wrappers.unlike_the_runtimes()
    for name, capsule in runtime.__pyx_capi__.items():
        result, _, parameters = (part.strip() for part in name_of(capsule).decode().rstrip(")").partition("("))
        if name == "eventElapsedTime":
            function = functools.partial(wrappers.ask, name, c_float)
            _kept.append(ctypes.CFUNCTYPE(c_float, c_size_t, c_size_t)(function))
            set_pointer(capsule, _kept[-1])
            setattr(runtime, name, function)
            continue
        if name in (_ALIKE + _RESULT_LAST).split():
            asking = functools.partial(wrappers.ask, name, _NUMBERS.get(result))
            functions[name] = asking if result in _NUMBERS else functools.partial(wrappers.call, name)
        if name in functions:
            set_pointer(capsule, _for_cython(functions[name], result, parameters.split(", ")))
            setattr(runtime, name, functions[name])
