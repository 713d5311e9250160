"""The simulator's NCCL, its stand-ins for other libraries, and what links against it."""

import os
import shutil

import pytest

from imgprobe.gpus import BY_ARCH
from imgprobe.simulation.execution import run_command

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="the simulator needs a C compiler")

TWO_RANKS = """
import atexit
class Id(ctypes.Structure):
    _fields_ = [("words", ctypes.c_uint64 * 16)]
INT32, FLOAT32, INT8 = 2, 7, 0
check(cuda.ncclGetUniqueId(byref(unique := Id())))
rank, data, world = int(not os.fork()), (c_int * 8)(), c_void_p()
rank or atexit.register(os.wait)
cuda.ncclGetLastError.restype = ctypes.c_char_p

def nccl(name, *arguments):
    if getattr(cuda, f"nccl{name}")(*arguments):
        raise RuntimeError(f"invalid usage: {cuda.ncclGetLastError().decode()}")

def join(device):
    cuda.cudaSetDevice(device), launch()
    nccl("CommInitRank", byref(world), 2, unique, rank)

def call(name, count, *others):
    buffers = (data,) if name in ("Send", "Recv") else (data, data)
    nccl(name, *buffers, c_size_t(count), *others, world, None)
"""


@pytest.mark.parametrize(
    ("source", "count", "status", "words"),
    [
        ("join(0); call('AllReduce', 1, INT32, 0)", 2, "fail", "are both on GPU 0"),
        ("join(0); call('AllReduce', 1, INT32, 0)", 1, "warn", "more than the 1 GPU"),
        ("os.environ['NCCL_HOSTID'] = str(rank); join(0); call('AllReduce', 1, INT32, 0)", 2, "pass", "its end"),
        ("join(rank); call('AllReduce', 4 + 4 * rank, INT32, 0)", 2, "fail", "(sum of int32) of 32"),
        ("join(rank); read_device(); call('AllReduce', 4 + rank, INT32, 0)", 2, "warn", "made up"),
        ("join(rank); read_device(); call('AllReduce', 4 + rank, INT32, 0); import absent", 2, "fail", "absent"),
        ("join(rank); call('AllReduce', 4, (INT32, FLOAT32)[rank], 0)", 2, "fail", "sum of float32"),
        ("join(rank); call('AllReduce', 4, INT32, 2 * rank)", 2, "fail", "maximum of int32"),
        ("join(rank); call('Broadcast', 4, INT32, 1 - rank)", 2, "fail", "with root 1"),
        ("join(rank); call('AllGather', 4, INT32) if rank else call('AllReduce', 4, INT32, 0)", 2, "fail", "gather"),
        ("join(rank); call(('Send', 'Recv')[rank], 4 + rank, INT32, 1 - rank)", 2, "fail", "a transfer of 20"),
        ("join(rank); call('Broadcast', *((4, INT32), (16, INT8))[rank], 0)", 2, "pass", "its end"),
    ],
)
def test_ranks_need_their_own_gpus_and_the_same_calls(simulate, source, count, status, words):
    _, (finding,) = simulate(TWO_RANKS + source, count=count)
    assert (finding.status, words in finding.message) == (status, True), finding.message


@pytest.mark.parametrize(
    ("after", "status", "words"), [("", "warn", "no replay runs it"), ("raise KeyError('typo')", "fail", "typo")]
)
def test_a_kernel_that_a_graph_leaves_out_is_a_warning(simulate, after, status, words):
    _, (finding,) = simulate(f"capture(); launch(); {after}")
    assert (finding.status, words in finding.message) == (status, True), finding.message
    assert "saw the error" not in finding.message


def test_a_kernel_that_is_kept_out_of_a_graph_on_purpose_is_no_warning(simulate):
    relax = "check(cuda.cuThreadExchangeStreamCaptureMode(byref(ctypes.c_int(2))))"
    _, (finding,) = simulate(f"capture(); {relax}; launch()")
    assert finding.status == "pass", finding.message


def test_zeros_that_any_simulated_job_saves_take_no_disk_and_read_back_the_same(simulate, tmp_path):
    parts, path = "[b'head', b'weights' + bytes(2**25), b'tail', bytes(2**25)]", tmp_path / "weights"
    simulate(f"with open({str(path)!r}, 'wb', 0) as file: file.writelines({parts})")
    assert path.read_bytes() == b"headweights" + bytes(2**25) + b"tail" + bytes(2**25)
    assert path.stat().st_blocks * 512 < 2**20


def test_calls_that_libraries_make_as_they_start_are_answered(simulate):
    source = """
        # cuDNN's frontend refuses an engine whose number is not below the count, and Transformer Engine asks for 17.
        cuda.cudnnBackendGetAttribute(None, 802, 3, c_size_t(1), None, byref(engines := c_size_t()))
        assert engines.value > 17
        check(cuda.cublasCreate_v2(byref(handle := c_void_p())))
        check(cuda.cublasGemmEx_64(handle) or cuda.cuProfilerStart())
        for code, error in ((b".target sm_100a", 209), (b".target sm_90", 0)):
            check(cuda.cuLinkCreate_v2(0, None, None, byref(link := c_void_p())))
            assert cuda.cuLinkAddData_v2(link, 1, code, c_size_t(len(code)), None) == error
        check(cuda.cuLinkComplete(link, byref(image := ctypes.c_char_p()), None))
        assert image.value == code
    """
    summary, _ = simulate(source)
    assert (summary.exceptions, summary.not_simulated) == ([], [])
    assert summary.library_calls == {"cuBLAS": {"cublasGemmEx_64"}}


def test_a_vr200_gives_its_oversized_shared_memory_as_triton_asks_for_it(simulate):
    source = """
        for attribute, value in ((97, 227 << 10), (150, 327 << 10)):
            check(cuda.cuDeviceGetAttribute(byref(limit := c_int()), attribute, 0))
            assert limit.value == value
        check(cuda.cuModuleLoadData(byref(module := c_void_p()), b".target sm_107a"))
        for right in ([1, 1], [0, 1]):
            check(cuda.cuModuleGetFunction(byref(kernel := c_void_p()), module, b"scale"))
            assert [cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, value + more, None) for more in (0, 1)] == right
            check(cuda.cuFuncSetAttribute(kernel, 17, 3))
    """
    assert simulate(source, BY_ARCH["10.7"])[1][0].status == "pass"


@pytest.mark.parametrize(
    ("function", "sysroot", "links"), [("cuInit", "", True), ("cudaMalloc", "", False), ("cuInit", "/conda", False)]
)
def test_lcuda_links_what_it_would_on_a_real_node(tmp_path, function, sysroot, links):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\n[ "$1" = -print-sysroot ] && echo {sysroot} || exec gcc "$@"\n')
    compiler.chmod(0o755)
    (tmp_path / "main.c").write_text(f"int {function}(void); int main(void) {{ return {function}(); }}")
    command = ["sh", "-c", 'cd "$0" && ./compiler main.c -lcuda && ./a.out', str(tmp_path)]
    status, _ = run_command(command, BY_ARCH["9.0"], 1, {**os.environ, "CC": str(compiler), "CXX": str(compiler)})
    assert (tmp_path / "a.out").exists() == (status == 0) == links


def test_what_jobs_log_from_nvml_is_answered(simulate):
    source = """
        nvml, words = ctypes.CDLL("libnvidia-ml.so.1"), (ctypes.c_uint64 * 16)()
        check(nvml.nvmlDeviceGetHandleByIndex_v2(1, byref(device := c_void_p())))
        for name in ("UtilizationRates", "PowerUsage", "TotalEnergyConsumption", "NumaNodeId", "MemoryInfo_v2"):
            check(getattr(nvml, f"nvmlDeviceGet{name}")(device, words))
        assert 79 < words[1] / 2**30 < 80 and words[1] == words[3] + words[4]
        check(nvml.nvmlDeviceGetCpuAffinity(device, 16, words))
        assert {core for core in range(1024) if words[core // 64] >> core % 64 & 1} == os.sched_getaffinity(0)
        check(nvml.nvmlDeviceGetPciInfo_v3(device, info := ctypes.create_string_buffer(68)))
        check(nvml.nvmlDeviceGetHandleByPciBusId_v2(info.raw[36:], byref(same := c_void_p())))
        assert same.value == device.value
        launch()
    """
    _, findings = simulate(source, count=2)
    assert [finding.status for finding in findings] == ["pass"], findings


def test_a_call_that_is_not_simulated_leaves_no_error_for_a_later_launch(simulate):
    source = """
        assert cuda.cudaGraphNodeGetToolsId(None, None) and cuda.cudaGraphClone(None, None)
        check(cuda.cudaGetLastError()), launch()
    """
    _, (verdict, warning) = simulate(source)
    assert verdict.status == "pass", verdict
    assert "cudaGraphClone" in warning.message
    assert "ToolsId" not in warning.message
