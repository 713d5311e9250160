"""The simulator under real torch, in one venv that all these tests share."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from imgprobe.gpus import BY_ARCH
from imgprobe.simulation import verdicts
from imgprobe.simulation.execution import SimulationRequest, run_and_judge, run_command

pytestmark = [pytest.mark.wheels, pytest.mark.slow, pytest.mark.usefixtures("keeps_bytecode")]

PROGRAMS = Path(__file__).with_name("simulated")
TWO_RANKS = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29517")
CAPTURE = """
import torch
x = torch.arange(4, device="cuda")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    total = x.sum(){inside}
assert x[x > 1].tolist() == [2, 3]
"""
REPLAY = """
import torch
scores = torch.zeros(4, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    best = scores.argmax()
for chosen in (2, 3):
    scores[chosen] = chosen
    graph.replay()
    assert best.item() == chosen
"""


@pytest.fixture(scope="module")
def venv(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch") / "venv"
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, "torch==2.14.0", "transformers", "numpy", "setuptools")
    return folder


@pytest.fixture
def python(venv):
    def run(arch, *arguments, count=1):
        environment = {**os.environ, "PATH": f"{venv}/bin:{os.environ['PATH']}"}
        status, summary = run_command(["python", *map(str, arguments)], BY_ARCH[arch], count, environment)
        (finding,) = verdicts.judge(summary, status, "python")
        return finding, summary

    return run


def test_item_fails_during_capture_only(python):
    finding, _ = python("10.3", "-c", CAPTURE.format(inside=".item()"))
    assert finding.status == "fail"
    assert "being captured" in finding.message
    finding, summary = python("10.3", "-c", CAPTURE.format(inside=""))
    assert (finding.status, summary.graphs, summary.made_up_value_read) == ("pass", 1, False)


def test_a_capture_fails_for_its_streams_and_for_a_first_matmul(python, capfd):
    _, summary = python("9.0", PROGRAMS / "broken_captures.py")
    said = capfd.readouterr().out.splitlines()
    for line, words in zip(said, ("joined ok", "unjoined work", "uncaptured work", "cublasCreate"), strict=True):
        assert words in line
    assert [fault.kind for fault in summary.faults] == ["capture-streams", "capture-streams", "capture"]


def test_a_grouped_matmul_for_hopper_alone_fails_on_b300(python):
    finding, summary = python("10.3", PROGRAMS / "grouped_matmul.py")
    assert (finding.status, [fault.kind for fault in summary.faults]) == ("fail", ["trap"])
    assert "_scaled_grouped_mm" in finding.message


def test_a_replayed_graph_computes_from_its_new_inputs(python):
    finding, summary = python("10.3", "-c", REPLAY)
    assert (finding.status, summary.graphs) == ("pass", 1)


@pytest.mark.parametrize(("size", "status"), [(8, "fail"), (2**24, "warn")])
def test_an_exception_fails_only_if_the_values_were_real(python, size, status):
    finding, _ = python("9.0", "-c", f"import torch; assert torch.ones({size}, device='cuda').sum().item() < 0")
    assert finding.status == status
    assert "AssertionError" in finding.message


def test_a_triton_kernel_fails_until_it_needs_less_shared_memory(python):
    finding, _ = python("10.3", PROGRAMS / "triton_matmul.py", 6)
    assert finding.status == "fail"
    assert "The kernel matmul needs more shared memory" in finding.message
    finding, summary = python("10.3", PROGRAMS / "triton_matmul.py", 3)
    assert (finding.status, summary.kernels["triton"]) == ("pass", {"matmul"})


def test_torch_compile_makes_and_launches_a_kernel(python):
    source = "import torch; torch.compile(lambda x: x.sin() + 1)(torch.ones(9, device='cuda'))"
    finding, summary = python("10.0", "-c", source)
    assert finding.status == "pass"
    assert any(name.startswith("triton_poi") for names in summary.kernels.values() for name in names)
    assert "Triton" in {each.compiler for each in summary.compiles}


def test_collectives_ddp_and_fsdp_give_the_right_values(python):
    assert python("10.0", *TWO_RANKS, PROGRAMS / "collectives.py", count=2)[0].status == "pass"


def test_llama_8b_needs_more_than_an_h100_and_less_for_each_rank_under_fsdp(python, capfd):
    finding, _ = python("9.0", PROGRAMS / "llama.py")
    assert finding.status == "fail"
    assert "ran out of memory" in finding.message
    finding, alone = python("10.3", PROGRAMS / "llama.py")
    assert finding.status == "pass"
    assert json.loads(capfd.readouterr().out.splitlines()[-1])["host"] < 4e9
    finding, sharded = python("10.3", *TWO_RANKS, PROGRAMS / "llama.py", count=2)
    assert (finding.status, [peak.rank for peak in sharded.peaks]) == ("pass", [0, 1])
    assert max(peak.bytes for peak in sharded.peaks) < alone.peaks[0].bytes


def test_deepspeeds_fused_adam_compiles_for_b200_only_in_a_later_release(python, venv, uv, monkeypatch, tmp_path):
    uv("pip", "install", "--python", venv, "cuda-toolkit[nvcc,cccl,crt,nvvm]", "deepspeed==0.15.4", "ninja")
    (toolkit,) = venv.glob("lib/*/site-packages/nvidia/cu13")
    monkeypatch.setenv("CUDA_HOME", str(toolkit))
    # Optimising the extension's host code would take minutes.
    (tmp_path / "g++").write_text(f'#!/bin/sh\nexec {shutil.which("g++")} "$@" -O0 -g0\n')
    (tmp_path / "g++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    finding, _ = python("10.0", PROGRAMS / "fused_adam.py")
    assert finding.status == "fail"
    assert "compute_1." in finding.message
    # NVIDIA's wheels lack the folder and the name by which an extension links to the runtime.
    (toolkit / "lib64").mkdir()
    (toolkit / "lib64/libcudart.so").symlink_to(toolkit / "lib/libcudart.so.13")
    uv("pip", "install", "--python", venv, "--upgrade-package=deepspeed", "deepspeed")
    finding, summary = python("10.0", PROGRAMS / "fused_adam.py")
    assert finding.status == "pass", finding
    assert any("multi_tensor_apply" in name for names in summary.kernels.values() for name in names)


def test_the_profiler_exports_its_traces(venv, tmp_path):
    words = [str(venv / "bin/python"), str(PROGRAMS / "profiler.py"), str(tmp_path)]
    verdict, left_out = run_and_judge(SimulationRequest("9.0", 1, words))
    assert verdict.status == "pass"
    assert "the profiling of kernels" in left_out.message
    assert ["aten::sum" in trace.read_text() for trace in tmp_path.glob("*.json")] == [True, True]


def test_small_operations_have_real_values(python):
    finding, summary = python("9.0", PROGRAMS / "values.py")
    assert (finding.status, summary.made_up_value_read) == ("pass", False)


@pytest.mark.parametrize(
    ("launcher", "dtype", "warnings"), [((), "float64", ["simulate.attention"]), (TWO_RANKS, "bfloat16", [])]
)
def test_a_job_ends_after_its_steps_and_names_its_attention(venv, capfd, launcher, dtype, warnings):
    count = 2 if launcher else 1
    words = [str(venv / "bin/python"), *launcher, str(PROGRAMS / "endless.py"), dtype]
    verdict, *others = run_and_judge(SimulationRequest("9.0", count, words, steps=3))
    assert (verdict.status, verdict.evidence["exit_status"]) == ("pass", 0)
    assert "took 3 optimizer steps" in verdict.message
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(["step 1", "step 2", "step 3"] * count)
    assert [finding.id for finding in others] == warnings
    assert [("unfused" in backend) for backend in verdict.evidence["attention"]] == [bool(warnings)]
    assert all("dtype" in finding.message for finding in others)


def test_steps_are_counted_as_a_cuda_graph_replays_them(venv, capfd):
    source = """if True:
        import torch
        weights = torch.ones(8, device="cuda", requires_grad=True)
        optimizer, graph = torch.optim.SGD([weights]), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            weights.sum().backward()
        for step in range(1, 9):
            graph.replay()
            optimizer.step()
            print(step)
    """
    verdict, *_ = run_and_judge(SimulationRequest("9.0", 1, [str(venv / "bin/python"), "-c", source], steps=3))
    assert (verdict.status, capfd.readouterr().out.split()) == ("pass", ["1", "2", "3"]), verdict


def test_integers_are_real_at_any_size_and_made_up_values_are_plausible(python):
    finding, summary = python("9.0", PROGRAMS / "plausible_values.py")
    assert (finding.status, summary.not_simulated) == ("pass", []), finding


def test_a_sample_of_torchs_operators_give_the_cpus_values(python, venv, uv):
    uv("pip", "install", "--python", venv, "expecttest")
    benchmark = Path(__file__).parents[2] / "benchmarks" / "torch_operators.py"
    assert python("9.0", benchmark, "--sample=60")[0].status == "pass"


def test_cupy_and_cuda_bindings_reach_the_simulator(python, venv, uv, tmp_path):
    uv("pip", "install", "--python", venv, "cupy-cuda13x==14.2.0")
    finding, summary = python("9.0", PROGRAMS / "python_runtimes.py", tmp_path)
    assert (finding.evidence["exit_status"], summary.not_simulated) == (0, []), finding
    assert {"scale", "cupy_multiply__float32_float32_float32"} <= summary.kernels["cupy-cuda13x"]
    assert [fault.kind for fault in summary.faults if fault.kernel] == ["threads"]


def test_flash_attention_4_runs_only_with_a_cute_dsl_that_compiles_it(python, venv, uv):
    def run(dsl, quack):
        packages = ("flash-attn-4==4.0.0b19", f"nvidia-cutlass-dsl[cu13]=={dsl}", f"quack-kernels=={quack}")
        uv("pip", "install", "--python", venv, *packages)
        return python("10.3", PROGRAMS / "flash_attention_4.py")[0]

    broken, healthy = run("4.6.1", "0.6.2"), run("4.6.2", "0.6.4")
    assert broken.status == "fail"
    assert "n_block_first" in broken.message
    assert (healthy.status, healthy.evidence["attention"]) == ("pass", ["FlashAttention 4"]), healthy
