"""`imgtool run --simulate`, with a program that calls the CUDA driver itself."""

import json
import shutil

import pytest

from helpers import ALLOCATES_100_GIB, IMGTOOL, imgtool, run

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def test_a_program_that_fits_on_one_gpu_and_not_on_another(make_venv, tmp_path):
    venv = make_venv()

    def simulate(gpu):
        flags = ["--simulate", gpu, "--gpus=2", "--venv", venv, "--report", tmp_path / gpu]
        result = run(*IMGTOOL, "run", *flags, "--", "python", "-c", ALLOCATES_100_GIB, "--help")
        findings = json.loads((tmp_path / gpu / "report.json").read_text())["findings"]
        return result, next(finding for finding in findings if finding["id"] == "simulate.run")

    result, verdict = simulate("h100")
    assert (result.status, verdict["status"], verdict["level"]) == (7, "fail", "simulated")
    assert "ran out of memory" in result.stderr
    result, verdict = simulate("b300")
    assert (result.status, result.stdout) == (0, f"2 GPUs in {venv}\n")
    assert "100.8 GiB" in result.stderr


def test_a_bad_launch_that_the_program_ignores_exits_1(make_venv):
    code = """
from ctypes import CDLL, Structure, byref, c_uint, c_void_p
class Dim(Structure):
    _fields_ = [(name, c_uint) for name in "xyz"]
cuda = CDLL("libcuda.so.1")
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(byref(context := c_void_p()), 0)
cuda.cuCtxSetCurrent(context)
cuda.cuModuleLoadData(byref(module := c_void_p()), b".target sm_80")
cuda.cuModuleGetFunction(byref(kernel := c_void_p()), module, b"scale")
CDLL(None).cudaLaunchKernel(kernel, Dim(1, 1, 1), Dim(2048, 1, 1), None, None, None)
"""
    result = run(*IMGTOOL, "run", "--simulate=h100", "--venv", make_venv(), "--", "python", "-c", code)
    assert (result.status, "FAIL simulate.run" in result.stderr) == (1, True), result


def test_bad_input(make_venv, tmp_path):
    venv = make_venv()
    imgtool("run", "--simulate=b300", "--venv", venv).refused(2, "no command", "--")
    imgtool("run", "--simulate=h100,z9", "--venv", venv, "--", "true").refused(2, "z9")
    imgtool("run", "--simulate=b301", "--venv", venv, "--", "true").refused(2, "Did you mean")
    imgtool("run", "--simulate=b300", "--venv", tmp_path, "--", "true").refused(2, "not a venv")
    imgtool("run", "--simulate=b300", "--venv", venv, "image", "--", "true").refused(2, "Leave out one")
    imgtool("run", "--simulate=b300", "--venv", venv, "--", "no-such-program").refused(2, "cannot be started")
    imgtool("run", "--simulate=b300", "-C", tmp_path, "--", "true").refused(2, "No image has been built")
