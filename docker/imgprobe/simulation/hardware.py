"""What each simulated GPU says about itself. Adding one is adding a row."""

from __future__ import annotations

import struct
import uuid
from dataclasses import dataclass, replace
from typing import NamedTuple

from imgprobe.gpus import Gpu

MAX_DEVICES = 16
_MIB = 2**20
# An H100 with an empty context had this much less than its total free. The other GPUs are assumed to match.
CONTEXT_MEMORY = 552_402_944

# The numbers of CUdevice_attribute.
_MULTIPROCESSORS, _PCI_BUS, _L2_CACHE, _MAJOR, _MINOR = 16, 33, 38, 75, 76
_SHARED_PER_MULTIPROCESSOR, _SHARED_OPT_IN, _CLUSTER_LAUNCH, _TENSOR_MAPS = 81, 97, 120, 127
_INTEGRATED, _THREADS_PER_MULTIPROCESSOR, _BLOCKS_PER_MULTIPROCESSOR, _SHARED_OVERSIZED = 18, 39, 106, 150

# Every cuDeviceGetAttribute value that is not 0, read from an H100 80GB HBM3 with driver 580.178.04.
_H100_ATTRIBUTES = """
    1=1024 2=1024 3=1024 4=64 5=2147483647 6=65535 7=65535 8=49152 9=65536 10=32 11=2147483647 12=65536 13=1980000
    14=512 15=1 16=132 19=1 21=131072 22=131072 23=65536 24=16384 25=16384 26=16384 27=32768 28=32768 29=2048 30=512
    31=1 32=1 36=2619000 37=5120 38=52428800 39=2048 40=3 41=1 42=32768 43=2048 44=1 45=32768 46=32768 47=8192
    48=8192 49=32768 51=32 52=32768 53=32768 54=2046 55=32768 56=131072 57=65536 58=16384 59=16384 60=16384 61=32768
    62=2048 63=32768 64=32768 65=2048 66=32768 67=32768 68=2046 69=268435456 70=131072 71=65000 72=2097120 73=32768
    74=32768 75=9 77=32768 78=1 79=1 80=1 81=233472 82=65536 83=1 87=2 89=1 90=1 91=1 95=1 96=1 97=232448 99=1 102=1
    103=1 106=32 107=1 108=32768000 109=134217728 110=1 111=1024 112=1 113=1 114=1 115=1 116=1 117=1 118=100 119=9
    120=1 121=1 122=1 123=1 124=1 125=1 126=4 127=1 128=1 129=1 131=-1 139=590352606 140=381751518 141=1 142=1 144=1
    145=1
"""


@dataclass(frozen=True)
class GpuModel:
    name: str
    memory: int
    """The total that CUDA reports, which is a little less than nvidia-smi's."""
    differences: dict[int, int]
    """The attributes that are known to differ from the H100's."""
    source: str
    driver: tuple[str, int] = ("595.45.04", 13020)
    """The driver and its CUDA are new enough that no toolkit is refused for its version. The audit judges drivers."""


_BEFORE_HOPPER = {_CLUSTER_LAUNCH: 0, _TENSOR_MAPS: 0}
# The CUDA programming guide gives these limits for 8.6, 8.9 and 12.x.
_SMALL_MULTIPROCESSORS = {
    _SHARED_PER_MULTIPROCESSOR: 100 * 1024,
    _SHARED_OPT_IN: 99 * 1024,
    _THREADS_PER_MULTIPROCESSOR: 1536,
}

MODELS = {
    80: GpuModel(
        "NVIDIA A100-SXM4-80GB",
        81_153 * _MIB,
        {
            _MULTIPROCESSORS: 108,
            _L2_CACHE: 40 * _MIB,
            _SHARED_PER_MULTIPROCESSOR: 164 * 1024,
            _SHARED_OPT_IN: 163 * 1024,
            **_BEFORE_HOPPER,
        },
        "NVIDIA's Ampere tuning guide. The memory is the 79.25 GiB of torch's out-of-memory message.",
    ),
    86: GpuModel(
        "NVIDIA A40",
        45_416 * _MIB,
        {_MULTIPROCESSORS: 84, _L2_CACHE: 6 * _MIB, **_SMALL_MULTIPROCESSORS, **_BEFORE_HOPPER},
        "torch's device properties in public logs, and NVIDIA's GA102 white paper.",
    ),
    89: GpuModel(
        "NVIDIA L40S",
        45_589 * _MIB,
        {_MULTIPROCESSORS: 142, _L2_CACHE: 96 * _MIB, **_SMALL_MULTIPROCESSORS, **_BEFORE_HOPPER},
        "torch's device properties in public logs, and NVIDIA's Ada white paper.",
    ),
    90: GpuModel("NVIDIA H100 80GB HBM3", 85_017_493_504, {}, "Read from the device."),
    100: GpuModel(
        "NVIDIA B200",
        182_631 * _MIB,
        {_MULTIPROCESSORS: 148, _L2_CACHE: 126 * _MIB},
        "torch's device properties in public logs. NVIDIA's Blackwell tuning guide gives the H100's shared memory.",
    ),
    103: GpuModel(
        "NVIDIA B300 SXM6 AC",
        274_114 * _MIB,
        {_MULTIPROCESSORS: 148, _L2_CACHE: 126 * _MIB},
        "The name, and 267.69 GiB in torch's out-of-memory message, are from public logs. The rest is the B200's.",
    ),
    107: GpuModel(
        "NVIDIA VR200",
        285_247 * _MIB,
        {_MULTIPROCESSORS: 148, _L2_CACHE: 126 * _MIB, _SHARED_OVERSIZED: 334_848},
        "The memory and driver are a pre-release board's, in NVIDIA/k8s-test-infra. The oversized shared memory is "
        "from CUTLASS's arch.h, and Triton 3.9 asserts the B200's limit for opting in. The rest is the B200's.",
        driver=("615.23", 13040),
    ),
    110: GpuModel(
        "NVIDIA Thor",
        125_772 * _MIB,
        {_MULTIPROCESSORS: 20, _L2_CACHE: 32 * _MIB, _THREADS_PER_MULTIPROCESSOR: 1536, _INTEGRATED: 1},
        "deviceQuery's output in CUTLASS's issue 2784. The CPU shares this memory.",
    ),
    120: GpuModel(
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        97_250 * _MIB,
        {_MULTIPROCESSORS: 188, _L2_CACHE: 128 * _MIB, **_SMALL_MULTIPROCESSORS},
        "torch's device properties in public logs.",
    ),
    121: GpuModel(
        "NVIDIA GB10",
        122_570 * _MIB,
        {_MULTIPROCESSORS: 48, _L2_CACHE: 24 * _MIB, **_SMALL_MULTIPROCESSORS, _INTEGRATED: 1},
        "deviceQuery's output in public logs. The CPU shares this memory.",
    ),
}
# These boards have another's architecture, and their own memory.
_FROM_NVIDIA_SMI = "The memory is the total less what is reserved, in public dumps of nvidia-smi."
_BY_NAME = {
    "H200": GpuModel("NVIDIA H200", 143_156 * _MIB, {}, "torch's device properties in public logs."),
    "GB200": replace(MODELS[100], name="NVIDIA GB200", memory=188_729 * _MIB, source=_FROM_NVIDIA_SMI),
    "GB300": replace(MODELS[103], name="NVIDIA GB300", memory=283_261 * _MIB, source=_FROM_NVIDIA_SMI),
}
# cuda_occupancy.h gives these. The other GPUs have the H100's 32.
_RESIDENT_BLOCKS = {86: 16, 89: 24, 107: 16, 110: 24, 120: 24, 121: 24}


def model_of(gpu: Gpu) -> GpuModel:
    """Return the model for the GPU's first name, or else for its architecture."""
    return _BY_NAME.get(gpu.names[0], MODELS[gpu.capability])


class Field(NamedTuple):
    """A member of cudaDeviceProp, with its offsets in the headers of CUDA 12.9 and 13.1."""

    name: str
    attribute: int
    format: str
    offset_12: int
    offset_13: int | None


# Members that are left out, such as the limits of textures, are 0.
FIELDS = (
    Field("sharedMemPerBlock", 8, "Q", 296, 296),
    Field("regsPerBlock", 12, "i", 304, 304),
    Field("warpSize", 10, "i", 308, 308),
    Field("memPitch", 11, "Q", 312, 312),
    Field("maxThreadsPerBlock", 1, "i", 320, 320),
    Field("maxThreadsDim[0]", 2, "i", 324, 324),
    Field("maxThreadsDim[1]", 3, "i", 328, 328),
    Field("maxThreadsDim[2]", 4, "i", 332, 332),
    Field("maxGridSize[0]", 5, "i", 336, 336),
    Field("maxGridSize[1]", 6, "i", 340, 340),
    Field("maxGridSize[2]", 7, "i", 344, 344),
    Field("clockRate", 13, "i", 348, None),
    Field("totalConstMem", 9, "Q", 352, 352),
    Field("major", 75, "i", 360, 360),
    Field("minor", 76, "i", 364, 364),
    Field("textureAlignment", 14, "Q", 368, 368),
    Field("texturePitchAlignment", 51, "Q", 376, 376),
    Field("multiProcessorCount", 16, "i", 388, 384),
    Field("integrated", 18, "i", 396, 388),
    Field("canMapHostMemory", 19, "i", 400, 392),
    Field("concurrentKernels", 31, "i", 576, 560),
    Field("ECCEnabled", 32, "i", 580, 564),
    Field("pciBusID", 33, "i", 584, 568),
    Field("asyncEngineCount", 40, "i", 600, 584),
    Field("unifiedAddressing", 41, "i", 604, 588),
    Field("memoryClockRate", 36, "i", 608, None),
    Field("memoryBusWidth", 37, "i", 612, 592),
    Field("l2CacheSize", 38, "i", 616, 596),
    Field("persistingL2CacheMaxSize", 108, "i", 620, 600),
    Field("maxThreadsPerMultiProcessor", 39, "i", 624, 604),
    Field("streamPrioritiesSupported", 78, "i", 628, 608),
    Field("globalL1CacheSupported", 79, "i", 632, 612),
    Field("localL1CacheSupported", 80, "i", 636, 616),
    Field("sharedMemPerMultiprocessor", 81, "Q", 640, 624),
    Field("regsPerMultiprocessor", 82, "i", 648, 632),
    Field("managedMemory", 83, "i", 652, 636),
    Field("concurrentManagedAccess", 89, "i", 676, 656),
    Field("computePreemptionSupported", 90, "i", 680, 660),
    Field("canUseHostPointerForRegisteredMem", 91, "i", 684, 664),
    Field("cooperativeLaunch", 95, "i", 688, 668),
    Field("sharedMemPerBlockOptin", 97, "Q", 696, 672),
    Field("maxBlocksPerMultiProcessor", 106, "i", 712, 688),
    Field("accessPolicyMaxWindowSize", 109, "i", 716, 692),
    Field("reservedSharedMemPerBlock", 111, "Q", 720, 696),
    Field("hostRegisterSupported", 99, "i", 728, 704),
    Field("memoryPoolsSupported", 115, "i", 744, 720),
    Field("clusterLaunch", 120, "i", 772, 748),
    Field("unifiedFunctionPointers", 129, "i", 776, 752),
)


def attributes(gpu: Gpu, index: int = 0) -> list[int]:
    values = [0] * 256
    for pair in _H100_ATTRIBUTES.split():
        number, value = map(int, pair.split("="))
        values[number] = value
    own = {_MAJOR: gpu.capability // 10, _MINOR: gpu.capability % 10, _PCI_BUS: index + 1}
    own[_BLOCKS_PER_MULTIPROCESSOR] = _RESIDENT_BLOCKS.get(gpu.capability, values[_BLOCKS_PER_MULTIPROCESSOR])
    for number, value in {**model_of(gpu).differences, **own}.items():
        values[number] = value
    return values


def describe(gpu: Gpu, index: int) -> bytes:
    """Pack the `Device` structure of native/simulator.h."""
    model, values = model_of(gpu), attributes(gpu, index)
    driver, cuda_version = model.driver
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{model.name} {index}")
    # cudaDeviceProp begins with the name, the UUID and the total memory in both versions.
    start = struct.pack("256s16s16xQ", model.name.encode(), identity.bytes, model.memory)
    properties_12, properties_13 = bytearray(start.ljust(1032, b"\0")), bytearray(start.ljust(1008, b"\0"))
    for field in FIELDS:
        struct.pack_into(field.format, properties_12, field.offset_12, values[field.attribute])
        if field.offset_13 is not None:
            struct.pack_into(field.format, properties_13, field.offset_13, values[field.attribute])
    head = struct.pack(
        "QQ256s16s48s16s16sii256i",
        model.memory,
        CONTEXT_MEMORY,
        model.name.encode(),
        identity.bytes,
        f"GPU-{identity}".encode(),
        f"0000:{values[_PCI_BUS]:02X}:00.0".encode(),
        driver.encode(),
        cuda_version,
        gpu.capability,
        *values,
    )
    return head + properties_12 + properties_13
