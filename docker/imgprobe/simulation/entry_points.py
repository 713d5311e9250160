"""Classes every entry point of the libraries that the simulator replaces, and generates those not written by hand.

`names/` lists the public functions of the releases that tools/update-names pins. A function of a later
release reaches the real library, which then asks for the driver's private tables and is reported for that.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

NATIVE = Path(__file__).with_name("native")
NAMES = Path(__file__).with_name("names")
_HAS_A_STREAM = re.compile(r"(__)?cu(da)?(Launch|Mem|Malloc|Free|Stream|Event|Graph|GetDriver)")


class Treatment(Enum):
    MODELLED = "It is written by hand in native/."
    COMPUTES = "It is recorded as work on the GPU, and succeeds."
    HARMLESS = "It has no output that the host reads, and succeeds."
    REAL = "It needs no GPU, and the real library answers."
    NOT_SIMULATED = "It is reported, and returns the library's error for what is not supported."


@dataclass(frozen=True)
class Interface:
    file: str
    title: str
    not_supported: str
    """The C expression that a function returns when it is not simulated."""
    harmless: tuple[str, ...]
    computes: tuple[str, ...] = ()
    real: tuple[str, ...] = ()
    failed: str = ""
    """What a function that computes returns when its stream refuses the work."""


INTERFACES = (
    Interface(
        "runtime",
        "the CUDA runtime",
        "NOT_SUPPORTED",
        harmless=(
            r"__cuda(RegisterFatBinaryEnd|UnregisterFatBinary|RegisterHostVar|RegisterUnifiedTable)",
            r"cuda(Device|Func)Set(CacheConfig|SharedMemConfig|GraphMemAttribute|MemPool)",
            r"cudaDevice(GraphMemTrim|(En|Dis)ablePeerAccess)|cudaSetDeviceFlags|cudaInitDevice",
            r"cudaProfiler(Start|Stop)|cudaCtxResetPersistingL2Cache|cudaLibraryUnload",
            r"cudaStream(Destroy|SetAttribute|AttachMemAsync)|cudaMem(Advise|PrefetchAsync)(_v2)?",
            r"cudaMemPool(SetAccess|SetAttribute|TrimTo)",
            r"cudaGraph(Destroy|ExecDestroy|Upload|(Retain|Release)UserObject)|cudaUserObject(Retain|Release)",
        ),
        real=(r"cudaRuntimeGetVersion|cudaCreateChannelDesc",),
    ),
    Interface(
        "driver",
        "the CUDA driver",
        "NOT_SUPPORTED",
        harmless=(
            r"cu(Module|Library)Unload|cuFuncLoad|cu(Ctx|Func|Kernel)Set(CacheConfig|SharedMemConfig)",
            r"cuDevicePrimaryCtx(Release|SetFlags)_v2|cuCtx(En|Dis)ablePeerAccess|cuStreamDestroy_v2",
            r"cuMem(Map|SetAccess)|cuGraph(Exec)?Destroy|cuLogs(Unr|R)egisterCallback",
            r"cuProfiler(Start|Stop)",
            # Only a kernel reads a tensor map.
            r"cuTensorMapSetAllocationClass",
        ),
    ),
    Interface("nvml", "NVML", "3", harmless=(r"nvml(Init(_v2|WithFlags)?|Shutdown)",)),
    Interface(
        "cublas",
        "cuBLAS",
        "15",
        harmless=(
            r"cublasSet(?!Matrix|Vector)\w+|cublas\w*Destroy(_v2)?",
            r"cublasLt\w+(SetAttribute|Init(_internal)?)",
        ),
        computes=(
            r"cublas(?:[SDCZH][a-z]|I[sdcz]a)\w+(_v2|Batched|Ex)(_64)?",
            r"cublas\w+Ex(_64)?",
            r"cublas(Hgemm|[CZ]gemm3m|[SDCZ](geam|dgmm)|(HSH|HSS|TS[ST])gemv\w*Batched)(_64)?",
        ),
        real=(r"cublas(Lt)?Get(Version(_v2)?|Property|CudartVersion|Status(Name|String))",),
        failed="13",
    ),
    Interface(
        "cudnn",
        "cuDNN",
        "3000",
        harmless=(r"cudnn(Set|Destroy)\w*|cudnnBackend(SetAttribute|Finalize)|cudnn\w+VersionCheck",),
        computes=(r"cudnnBackendExecute", r"cudnn(BatchNormalization|Convolution|Pooling|SpatialTf)\w+"),
        real=(r"cudnnGet(Version|Property|CudartVersion|MaxDeviceVersion|(Last)?ErrorString)",),
        failed="5000",
    ),
    Interface(
        "nccl",
        "NCCL",
        "5",
        harmless=(r"ncclComm(Destroy|Finalize|Deregister)|ncclRedOpDestroy",),
        real=(r"ncclGet(Version|ErrorString)|ncclParam\w+",),
    ),
)


class Generated(NamedTuple):
    source: str
    linker_script: str
    names: tuple[str, ...]


def modelled_names() -> set[str]:
    definition = re.compile(r"^(?:API [^(]*?(\w+)\(|(?:ALIAS|CREATES_HANDLE)\((\w+))", re.MULTILINE)
    names = {one or other for source in NATIVE.glob("*.c") for one, other in definition.findall(source.read_text())}
    return {name for name in names if re.match("cu|__cuda|nccl|nvml", name)}


def classify() -> dict[str, tuple[Interface, Treatment]]:
    modelled = modelled_names()
    classes = {}
    for interface in INTERFACES:
        patterns = {
            Treatment.REAL: interface.real,
            Treatment.HARMLESS: interface.harmless,
            Treatment.COMPUTES: interface.computes,
        }
        for name in (NAMES / f"{interface.file}.txt").read_text().split():
            matching = (treatment for treatment, each in patterns.items() if re.fullmatch("|".join(each), name))
            treatment = Treatment.MODELLED if name in modelled else next(matching, Treatment.NOT_SIMULATED)
            classes[name] = interface, treatment
    return classes


def generate() -> Generated:
    modelled = modelled_names()
    lines = ['#include "simulator.h"']
    # Each name is given the function that serves it.
    table = {name: name for name in modelled}
    for name, (interface, treatment) in classify().items():
        if body := _body(name, interface, treatment):
            parameters = "Stream **handle" if treatment is Treatment.COMPUTES else "void"
            lines.append(f"API int {name}({parameters}) {{ {body} }}")
            table[name] = name
    lines += [f"void {name}(void);" for name in sorted(modelled)]
    # Code built with a default stream for each thread calls the same functions under these names.
    aliases = {}
    for name in sorted(filter(_HAS_A_STREAM.match, table)):
        function = name
        if name in modelled and re.search("Launch|Memcpy|Memset|Stream|EventRecord", name):
            function = f"{name}_ptsz"
            lines.append(f"WITH_THREADS_STREAM({function}, {name})")
            table[function] = function
        aliases.update({name + suffix: function for suffix in ("_ptsz", "_ptds") if name + suffix != function})
    table.update(aliases)
    lines.append("const EntryPoint entry_points[] = {")
    for name, function in sorted(table.items()):
        lines.append(f'{{"{name}", (void (*)(void)){function}, {int(function in modelled)}}},')
    lines += ["};", f"const size_t entry_point_count = {len(table)};", ""]
    script = "".join(f"{alias} = {name};\n" for alias, name in aliases.items())
    return Generated("\n".join(lines), script, tuple(sorted(table)))


def _body(name: str, interface: Interface, treatment: Treatment) -> str | None:
    if treatment is Treatment.HARMLESS:
        return "return SUCCESS;"
    if treatment is Treatment.COMPUTES:
        launch = f'launch_in_library("{name}", "{interface.title}", &recorded, handle ? *handle : NULL)'
        return f"static bool recorded; return {launch} ? SUCCESS : {interface.failed};"
    if treatment is Treatment.NOT_SIMULATED:
        return f'static bool recorded; return not_simulated("{name}", CALLER, &recorded, {interface.not_supported});'
    return None
