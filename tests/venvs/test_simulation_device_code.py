"""The simulator, on what the real nvcc makes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from imgprobe.gpus import BY_ARCH
from imgprobe.simulation import activity, hardware, text, verdicts
from imgprobe.simulation.execution import run_command

pytestmark = pytest.mark.wheels

PROGRAMS = Path(__file__).with_name("simulated")
EXTENSION = """
__global__ void double_values(float *x) { x[threadIdx.x] *= 2; }
extern "C" void unchecked() { double_values<<<1, 32>>>(nullptr); }
extern "C" int checked() { unchecked(); return cudaGetLastError(); }
"""


@pytest.fixture(scope="module")
def toolkit(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toolkit")
    uv(
        "pip",
        "install",
        "--python",
        sys.executable,
        "--target",
        folder,
        "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.2.2",
    )
    return folder / "nvidia/cu13"


def nvcc(toolkit, source, sm, *flags):
    code = f"-gencode=arch={sm.replace('sm', 'compute')},code={sm}"
    linking = [f"-L{toolkit}/lib", f"-Xlinker=-rpath={toolkit}/lib"]
    result = subprocess.run([toolkit / "bin/nvcc", source, code, *linking, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


SHARED_RUNTIME = ("-cudart=none", "-l:libcudart.so.13")


@pytest.fixture(scope="module")
def site(toolkit, tmp_path_factory):
    """The package fast-ops has one library that is linked to the shared runtime, and one to the static."""
    site = tmp_path_factory.mktemp("venv") / "site-packages"
    (site / "fast_ops-1.0.dist-info").mkdir(parents=True)
    (site / "fast_ops-1.0.dist-info/RECORD").write_text("libshared.so,,\nlibstatic.so,,\n")
    (site / "ops.cu").write_text(EXTENSION)
    for name, flags in (("libshared.so", SHARED_RUNTIME), ("libstatic.so", ())):
        nvcc(toolkit, site / "ops.cu", "sm_100a", "-shared", "-Xcompiler=-fPIC", *flags, "-o", site / name)
    return site


@pytest.fixture
def call(site, tmp_path):
    def run(arch, line, library="libshared.so"):
        script = tmp_path / "train.py"
        script.write_text(f"import ctypes\nops = ctypes.CDLL('{site / library}')\n{line}\n")
        status, happened = run_command([sys.executable, str(script)], BY_ARCH[arch])
        return verdicts.judge(happened, status, "train.py")

    return run


@pytest.mark.parametrize("line", ["ops.unchecked()", "raise SystemExit(ops.checked())"])
def test_code_for_sm_100a_passes_on_b200_and_fails_on_b300(call, line):
    (on_b200,), (on_b300,) = call("10.0", line), call("10.3", line)
    assert (on_b200.status, on_b200.evidence["kernels"]) == ("pass", {"fast-ops": 1})
    assert on_b300.status == "fail"
    for words in ("double_values in libshared.so (package fast-ops)", "It has sm_100a.", f"train.py:3 (`{line}`)"):
        assert words in on_b300.message


def test_a_kernel_that_is_never_launched_does_not_fail(call):
    assert [finding.status for finding in call("10.3", "pass")] == ["skip"]


def test_a_static_runtime_is_reported_and_is_no_failure(call):
    run, left_out = call("10.0", "assert not ops.checked()", "libstatic.so")
    assert (run.status, left_out.status) == ("warn", "warn")
    assert f"{activity.STATIC_RUNTIME}, in libstatic.so (package fast-ops)" in left_out.message


@pytest.mark.parametrize("ending", ["raise RuntimeError('CUDA error 36')", "ctypes.string_at(0)"])
def test_a_failure_after_a_static_runtime_names_its_library(call, ending):
    run, _ = call("10.0", f"if ops.checked(): {ending}", "libstatic.so")
    assert run.status == "warn"
    assert f"The cause may be {activity.STATIC_RUNTIME}, in libstatic.so" in run.message


def test_what_nvcc_links_during_a_simulation_is_checked_and_needs_no_simulator_later(toolkit, site, tmp_path):
    (tmp_path / "main.cu").write_text(EXTENSION + "int main() { return checked(); }")
    build = f"{toolkit}/bin/nvcc -gencode=arch=compute_100a,code=sm_100a -L{toolkit}/lib {tmp_path}/main.cu"
    command = ["sh", "-c", f"{build} -o {tmp_path}/main && {tmp_path}/main"]
    status, summary = run_command(command, BY_ARCH["10.3"], environment={**os.environ, "CUDA_HOME": str(toolkit)})
    assert (status, summary.not_simulated) == (209, [])
    assert [fault.kind for fault in summary.faults] == ["no-kernel-image"]
    assert f"{toolkit}/lib/libcudart.so.13" in subprocess.check_output(["ldd", tmp_path / "main"], text=True)


@pytest.mark.parametrize(("sm", "errors"), [("sm_100a", ["0", "209"]), ("sm_100f", ["0", "0"])])
def test_a_bare_cubin_loads_where_it_would(toolkit, site, tmp_path, capfd, sm, errors):
    nvcc(toolkit, site / "ops.cu", sm, "-cubin", "-o", tmp_path / "ops.cubin")
    load = f"from ctypes import *; print(CDLL('libcuda.so.1').cuModuleLoad(byref(c_void_p()), b'{tmp_path}/ops.cubin'))"
    for arch in ("10.0", "10.3"):
        run_command([sys.executable, "-c", load], BY_ARCH[arch])
    assert capfd.readouterr().out.split() == errors


def test_the_error_codes_are_those_of_a_real_h100(toolkit, tmp_path, capfd):
    nvcc(toolkit, PROGRAMS / "faults.cu", "sm_90", *SHARED_RUNTIME, "-o", tmp_path / "faults")
    run_command([str(tmp_path / "faults")], BY_ARCH["9.0"])
    assert capfd.readouterr().out == (PROGRAMS / "faults-on-h100.txt").read_text()


@pytest.fixture(scope="module")
def limits(toolkit, tmp_path_factory):
    """The program, and what ptxas said of each kernel for Hopper."""
    program = tmp_path_factory.mktemp("limits") / "limits"
    flags = ("-gencode=arch=compute_80,code=sm_80", "-Xfatbin=-compress-all", "--resource-usage", *SHARED_RUNTIME)
    said = nvcc(toolkit, PROGRAMS / "limits.cu", "sm_90", *flags, "-o", program)
    usage = re.findall(r"entry function '(\w+)' for 'sm_90'.*?Used (\d+) registers([^\n]*)", said, re.DOTALL)
    return program, {
        name: (registers, (re.findall(r"(\d+) bytes smem", rest) or ["0"])[0]) for name, registers, rest in usage
    }


@pytest.mark.parametrize("arch", ["9.0", "8.6"])
def test_each_rule_of_a_launch_a_capture_and_a_tensor_map_is_checked(limits, capfd, arch):
    status, happened = run_command([str(limits[0])], BY_ARCH[arch])
    cases = [line.split("\t") for line in capfd.readouterr().out.splitlines()]
    assert status == 0
    assert len(cases) > 40
    assert [(case, got) for case, got, _, _ in cases] == [(case, right) for case, _, right, _ in cases]
    assert [fault.kind for fault in happened.faults] == [kind for *_, kind in cases if kind]
    assert not happened.not_simulated
    for fault in happened.faults:
        assert "{" not in text.describe_fault(fault, happened)


def test_a_kernels_attributes_are_those_that_ptxas_gave(limits, capfd):
    program, usage = limits
    run_command([str(program), "attributes"], BY_ARCH["9.0"])
    shown = {name: tuple(counts) for name, *counts in map(str.split, capfd.readouterr().out.splitlines())}
    assert shown == {name: usage[name] for name in ("hungry", "tiled", "bounded")}


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["-cubin"], "701"),
        (["-fatbin", "--no-compress"], "701"),
        (["-fatbin", "-Xfatbin=-compress-all", "--compress-mode=speed"], "701"),
        (["-ptx"], "0"),
    ],
)
def test_registers_are_read_from_every_form_of_cubin_and_ptx_is_not_checked(toolkit, tmp_path, capfd, flags, error):
    nvcc(toolkit, PROGRAMS / "hungry.cuh", "sm_100", "-x=cu", *flags, "-o", tmp_path / "code")
    launch = f"""if True:
        from ctypes import *
        cuda = CDLL("libcuda.so.1")
        cuda.cuModuleLoad(byref(module := c_void_p()), b"{tmp_path}/code")
        cuda.cuModuleGetFunction(byref(kernel := c_void_p()), module, b"hungry")
        print(*(cuda.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, None, None, None) for threads in (256, 1024)))
    """
    run_command([sys.executable, "-c", launch], BY_ARCH["10.3"])
    assert capfd.readouterr().out.split() == ["0", error]


def test_the_offsets_of_device_properties_are_the_headers(toolkit):
    checks = "".join(
        f'_Static_assert(offsetof(struct cudaDeviceProp, {field.name}) == {field.offset_13}, "{field.name}");\n'
        for field in hardware.FIELDS
        if field.offset_13 is not None
    )
    command = ["gcc", "-fsyntax-only", f"-I{toolkit}/include", "-xc", "-"]
    subprocess.run(command, input=f"#include <driver_types.h>\n{checks}", text=True, check=True)
