"""Asks the driver which GPUs are present. It does so in a child, since a broken driver can crash or hang."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from imgprobe.system import child

_NVML_NOT_SUPPORTED = 3
SIMULATION_VARIABLE = "IMGTOOL_SIMULATION"


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    selector: str
    """The value of CUDA_VISIBLE_DEVICES that leaves only this GPU."""
    mig: bool | None = None


@dataclass(frozen=True)
class Devices:
    present: tuple[Device, ...] = ()
    why_none: str = ""
    driver: str = ""
    cuda: str = ""
    """The newest CUDA that the loaded libcuda offers."""


def is_simulated() -> bool:
    """Whether the GPU that this process sees is the simulator's."""
    return bool(os.environ.get(SIMULATION_VARIABLE))


def detect() -> Devices:
    if is_simulated():
        return Devices(why_none="the GPU here is a simulated one")
    try:
        found = child.ask(sys.executable, "imgprobe.system.devices")
    except child.ChildFailed as error:
        return Devices(why_none=f"the NVIDIA driver failed: {error}")
    if isinstance(found, str):
        return Devices(why_none=found)
    visible = [part.strip() for part in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if part.strip()]
    present = (
        Device(name, arch, visible[i] if i < len(visible) else str(i), mig)
        for i, (name, arch, mig) in enumerate(found["gpus"])
    )
    return Devices(tuple(present), "", found["driver"], found["cuda"])


def _query() -> dict[str, object] | str:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is present"

    def call(function: str, *args: object) -> None:
        if code := getattr(cuda, function)(*args):
            text = ctypes.c_char_p()
            cuda.cuGetErrorString(code, ctypes.byref(text))
            raise OSError(f"{function} gave error {code}: {(text.value or b'unknown').decode()}")

    def number(function: str, *args: object) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *args)
        return value.value

    nvml = _nvml()
    found = []
    try:
        call("cuInit", 0)
        for index in range(number("cuDeviceGetCount")):
            device = number("cuDeviceGet", index)
            name = ctypes.create_string_buffer(256)
            call("cuDeviceGetName", name, len(name), device)
            # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
            major, minor = (number("cuDeviceGetAttribute", attribute, device) for attribute in (75, 76))
            address = ctypes.create_string_buffer(32)
            call("cuDeviceGetPCIBusId", address, len(address), device)
            found.append((name.value.decode(), f"{major}.{minor}", _mig(nvml, address.value, name.value)))
        version = number("cuDriverGetVersion")
    except OSError as error:
        return str(error)
    if not found:
        return "the NVIDIA driver sees no GPU"
    return {"gpus": found, "driver": _driver(nvml), "cuda": f"{version // 1000}.{version % 1000 // 10}"}


def _nvml() -> ctypes.CDLL | None:
    """A container has it only with the driver's `utility` capability."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() else nvml


def _driver(nvml: ctypes.CDLL | None) -> str:
    text = ctypes.create_string_buffer(80)
    if nvml and not nvml.nvmlSystemGetDriverVersion(text, len(text)):
        return text.value.decode()
    try:
        match = re.search(r" ([0-9]{3,4}(\.[0-9]+)+) ", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        return ""
    return match[1] if match else ""


def _mig(nvml: ctypes.CDLL | None, address: bytes, name: bytes) -> bool | None:
    if b" MIG " in name:
        return True
    handle, current, pending = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint()
    if not nvml or nvml.nvmlDeviceGetHandleByPciBusId_v2(address, ctypes.byref(handle)):
        return None
    code = nvml.nvmlDeviceGetMigMode(handle, ctypes.byref(current), ctypes.byref(pending))
    return {0: bool(current.value), _NVML_NOT_SUPPORTED: False}.get(code)


if __name__ == "__main__":
    child.answer(_query())
