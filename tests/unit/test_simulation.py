"""The simulator without torch: its library through ctypes, its Python hooks, and its verdicts."""

import itertools
import os
import re
import shutil
import struct
import subprocess

import pytest

from helpers import imgtool
from imgprobe.audit import coverage
from imgprobe.binaries.fatbin import MAGIC, Code
from imgprobe.errors import BadInput
from imgprobe.gpus import BY_ARCH, GPUS
from imgprobe.simulation import entry_points, hardware, library, simulator, text
from imgprobe.simulation.execution import SimulationRequest, run_command
from imgtool.commands.run import requests_of

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="the simulator needs a C compiler")

H100, B300 = BY_ARCH["9.0"], BY_ARCH["10.3"]


@pytest.mark.parametrize(
    ("broken", "fixed", "words"),
    [
        ("launch(target=b'sm_100a')", "launch(target=b'sm_90a')", "It has compute_100a."),
        ("launch(threads=1025)", "launch(threads=1024)", "1025 x 1 x 1 threads"),
        ("launch(shared=49153)", "launch(shared=49152)", "49153 bytes"),
        ("launch(); allocate(80 << 30)", "launch(); allocate(70 << 30)", "ran out of memory"),
        (
            "launch(); check(cuda.cuStreamSynchronize(capture()))",
            "launch(); cuda.cuStreamEndCapture(s := capture(), byref(c_void_p())); check(cuda.cuStreamSynchronize(s))",
            "being captured",
        ),
    ],
)
def test_a_fault_fails_with_its_cause_and_passes_once_fixed(simulate, broken, fixed, words):
    _, (finding,) = simulate(broken)
    assert (finding.id, finding.status, finding.level, finding.arch) == ("simulate.run", "fail", "simulated", "9.0")
    assert words in finding.message
    assert "train.py:" in finding.message
    assert [finding.status for finding in simulate(fixed)[1]] == ["pass"]


def test_a_call_that_is_not_simulated_is_named(simulate):
    summary, (run, left_out) = simulate("launch(); assert cuda.cuIpcGetMemHandle() == 801")
    assert (run.status, left_out.id, left_out.status) == ("pass", "simulate.not-simulated", "warn")
    assert "cuIpcGetMemHandle, in " in text.describe(summary)


def fatbin(code):
    flags = {"": 0, "a": 0x100000, "f": 0x200000}[code.variant]
    entry = struct.pack("<H2xIQ12xI8xQ16x", 1 if code.ptx else 2, 64, 0, code.capability, flags)
    return MAGIC + struct.pack("<Q", len(entry)) + entry


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.sm)
def test_code_loads_exactly_where_the_audit_says(simulate, capfd, gpu):
    capabilities = (75, 80, 86, 89, 90, 100, 101, 103, 110, 120)
    codes = [Code(*each) for each in itertools.product((False, True), capabilities, ("", "a", "f"))]
    simulate(f"for image in {list(map(fatbin, codes))}: print(cuda.cuModuleLoadData(byref(c_void_p()), image))", gpu)
    assert capfd.readouterr().out.split() == ["0" if coverage.kind(code, gpu) else "209" for code in codes]


def test_devices_follow_cuda_visible_devices_and_peaks_are_per_device(simulate):
    source = """
        os.environ["CUDA_VISIBLE_DEVICES"] = "3,1,9,0"
        check(cuda.cuDeviceGetCount(byref(count := c_int())))
        assert count.value == 2
        check(cuda.cuMemFree_v2(allocate(200 << 30)))
        launch(), allocate(100 << 30)
    """
    summary, (finding,) = simulate(source, B300, 4)
    assert finding.status == "pass"
    assert [(use.device, use.peak - hardware.CONTEXT_MEMORY) for use in summary.memory] == [(3, 200 << 30)]


def test_ranks_exchange_values_after_a_split(simulate):
    source = """
        class Id(ctypes.Structure):
            _fields_ = [("words", ctypes.c_uint64 * 16)]
        check(cuda.ncclGetUniqueId(byref(unique := Id())))
        rank = next((rank for rank in (1, 2, 3) if not os.fork()), 0)
        check(cuda.cudaSetDevice(rank))
        check(cuda.ncclCommInitRank(byref(world := c_void_p()), 4, unique, rank))
        check(cuda.ncclCommSplit(world, rank % 2, -rank, byref(half := c_void_p()), None))
        check(cuda.ncclAllGather(byref(c_int(rank)), pair := (c_int * 2)(), c_size_t(1), 2, half, None))
        check(cuda.ncclAllReduce(byref(total := c_int(rank)), byref(total), c_size_t(1), 2, 0, world, None))
        cuda.ncclGroupStart()
        cuda.ncclRecv(byref(before := c_int()), c_size_t(1), 2, (rank - 1) % 4, world, None)
        cuda.ncclSend(byref(own := c_int(rank)), c_size_t(1), 2, (rank + 1) % 4, world, None)
        check(cuda.ncclGroupEnd())
        assert (list(pair), total.value, before.value) == ([rank % 2 + 2, rank % 2], 6, (rank - 1) % 4)
        assert rank or [os.wait()[1] for _ in range(3)] == [0, 0, 0]
        launch()
    """
    assert [finding.status for finding in simulate(source, count=4)[1]] == ["pass"]


def test_a_subprocess_is_simulated_and_the_users_sitecustomize_still_runs(simulate, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    child = "import ctypes, sitecustomize; assert sitecustomize.OWN; ctypes.CDLL('libcuda.so.1'); raise KeyError(7)"
    summary, _ = simulate(
        f"import subprocess; subprocess.run([sys.executable, '-c', {child!r}])", PYTHONPATH=str(tmp_path)
    )
    assert [exception.text for exception in summary.exceptions] == ["KeyError: 7"]


def test_no_compiler_is_a_clear_error_and_a_cached_library_needs_none(tmp_path):
    with pytest.raises(library.NoCompiler, match="no C compiler"):
        library.build(tmp_path, {"PATH": str(tmp_path)})
    with simulator.simulate(H100, 1, tmp_path):
        pass
    with simulator.simulate(H100, 1, tmp_path, inherited={**os.environ, "PATH": str(tmp_path)}) as simulation:
        assert simulation.environment["LD_PRELOAD"].endswith(library.NAME)
    assert not simulation.folder.exists()


def test_bad_requests_are_refused():
    with pytest.raises(BadInput, match="0 GPUs"):
        run_command(["true"], H100, 0)
    with pytest.raises(BadInput, match="no-such-program cannot be started"):
        run_command(["no-such-program"], H100)


def test_the_sources_compile_without_a_warning():
    sources = sorted(entry_points.NATIVE.glob("*.c"))
    subprocess.run(["gcc", *library.FLAGS, "-Werror", "-fsyntax-only", *sources], check=True)


def test_every_gpu_has_a_model_and_every_pattern_names_an_entry_point():
    assert hardware.MODELS.keys() == {gpu.capability for gpu in GPUS}
    classes = entry_points.classify()
    for interface in entry_points.INTERFACES:
        names = [name for name, (owner, _) in classes.items() if owner is interface]
        for pattern in (*interface.harmless, *interface.computes, *interface.real):
            assert any(re.fullmatch(pattern, name) for name in names), pattern


def test_nvml_has_what_torch_needs_for_its_out_of_memory_message(simulate):
    source = """
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        assert nvml.nvmlInit_v2() == 0
        assert nvml.nvmlDeviceGetHandleByPciBusId_v2(b"00000000:01:00.0", byref(device := c_void_p())) == 0
        assert nvml.nvmlDeviceGetComputeRunningProcesses(device, byref(c_int(8)), None) == 0
        launch()
    """
    assert [finding.status for finding in simulate(source)[1]] == ["pass"]


@pytest.mark.parametrize(
    ("name", "size", "status"),
    [("h100", 100, "fail"), ("H200", 100, "pass"), ("gb200", 183, "pass"), ("gb300", 275, "pass")],
)
def test_a_gpu_named_by_the_user_has_its_own_memory(simulate, name, size, status):
    (request,) = requests_of(name, 1, SimulationRequest("", 1, ["python"]))
    _, (finding, *_) = simulate(f"launch(), allocate({size} << 30)", request.gpu)
    assert finding.status == status


@pytest.mark.parametrize(("arch", "status"), [("12.0", "fail"), ("8.9", "fail"), ("11.0", "pass"), ("10.7", "pass")])
def test_each_gpu_has_its_own_limit_on_shared_memory(simulate, arch, status):
    source = """
        check(cuda.cuModuleLoadData(byref(module := c_void_p()), b".target sm_80"))
        check(cuda.cuModuleGetFunction(byref(kernel := c_void_p()), module, b"scale"))
        check(cuda.cuFuncSetAttribute(kernel, 8, 128 << 10))
        check(cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 128 << 10, None, None, None))
    """
    assert simulate(source, BY_ARCH[arch])[1][0].status == status


def test_a_job_with_little_room_is_tight(simulate):
    _, (verdict, tight) = simulate("launch(); allocate(77 << 30)")
    assert (verdict.status, verdict.details.fit, tight.id, tight.status) == ("pass", "tight", "simulate.memory", "warn")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--simulate=h100 --rank=3", "Add --world-size"),
        ("--simulate=h100 --world-size=8 --rank=8", "no rank 8"),
        ("--simulate=h100 --try=MBS", "--try MBS=1,2,4"),
        ("--simulate=h100,b200 --try=A=1,2,3,4,5,6 --try=B=1,2,3,4,5,6", "72 runs"),
        ("--world-size=8", "is for a simulation"),
    ],
)
def test_a_large_job_that_makes_no_sense_is_refused(flags, words):
    imgtool("run", *flags.split(), "--", "true").refused(2, words)
