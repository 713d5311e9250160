"""Asks the driver which GPUs are present. It does so in a child, since a broken driver can crash or hang."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import dataclass

from imgprobe import child


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    selector: str
    """The value of CUDA_VISIBLE_DEVICES that leaves only this GPU."""


@dataclass(frozen=True)
class Devices:
    present: tuple[Device, ...] = ()
    why_none: str = ""


def detect() -> Devices:
    try:
        found = child.ask(sys.executable, "imgprobe.devices")
    except child.ChildFailed as error:
        return Devices(why_none=f"the NVIDIA driver failed: {error}")
    if isinstance(found, str):
        return Devices(why_none=found)
    visible = [part.strip() for part in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if part.strip()]
    return Devices(
        tuple(Device(name, arch, visible[i] if i < len(visible) else str(i)) for i, (name, arch) in enumerate(found))
    )


def _query() -> list[tuple[str, str]] | str:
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

    found = []
    try:
        call("cuInit", 0)
        for index in range(number("cuDeviceGetCount")):
            device = number("cuDeviceGet", index)
            name = ctypes.create_string_buffer(256)
            call("cuDeviceGetName", name, len(name), device)
            # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
            major, minor = (number("cuDeviceGetAttribute", attribute, device) for attribute in (75, 76))
            found.append((name.value.decode(), f"{major}.{minor}"))
    except OSError as error:
        return str(error)
    return found or "the NVIDIA driver sees no GPU"


if __name__ == "__main__":
    child.answer(_query())
