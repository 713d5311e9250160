"""The simulator under real torch, in one venv that all these tests share."""

import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest

from helpers import IMGTOOL, imgtool, run, write_files
from imgprobe.gpus import BY_ARCH
from imgprobe.simulation import text, verdicts
from imgprobe.simulation.execution import SimulationRequest, run_and_judge, run_command

pytestmark = [pytest.mark.wheels, pytest.mark.slow, pytest.mark.usefixtures("keeps_bytecode")]

PROGRAMS = Path(__file__).with_name("simulated")
MANY_RANKS, WIDE_MODEL = PROGRAMS / "many_ranks.py", PROGRAMS / "wide_model.py"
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
        (finding,) = [each for each in verdicts.judge(summary, status, "python") if each.id != "simulate.memory"]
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


def test_autotuning_stops_compiling_spare_candidates_and_still_finds_one_that_works(python):
    finding, summary = python("9.0", PROGRAMS / "autotuned.py")
    assert (finding.status, finding.evidence["untried_candidates"]) == ("pass", 7 + 1)
    assert "8 more candidates" in text.describe(summary)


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
    assert (finding.status, [use.rank for use in sharded.memory]) == ("pass", [0, 1])
    assert sharded.fullest.peak < alone.fullest.peak


@pytest.fixture
def command(venv, tmp_path):
    """Runs `imgtool run` as a user does, and gives the result with the report's findings."""

    def simulate(flags, *words, report="report"):
        flags = [*flags.split(), "--venv", venv, "--report", tmp_path / report]
        result = run(*IMGTOOL, "run", *flags, "--", *words, cwd=tmp_path)
        findings = json.loads((tmp_path / report / "report.json").read_text())["findings"]
        return result, [each for each in findings if each["id"] not in ("check.image", "check.project")]

    return simulate


def test_one_rank_of_1024_gets_answers_from_nccl_gloo_and_the_store(command):
    result, (verdict,) = command("--simulate=gb200 --world-size=1024", "python", MANY_RANKS, "collectives")
    assert (verdict["status"], verdict["evidence"]["ranks_that_ran"]) == ("pass", [0]), result
    assert verdict["evidence"]["peaks"][0]["parts"]["communication"] > 0


def test_ranks_that_others_depend_on_run_and_give_the_peaks_of_a_whole_job(command):
    script = f"torchrun --nnodes 8 --nproc-per-node 8 --master-addr head {MANY_RANKS} pipeline"
    result, (verdict,) = command("--simulate=h100 --world-size=64 --rank=1", "sh", "-c", script)
    assert (verdict["status"], verdict["evidence"]["ranks_that_ran"]) == ("pass", [0, 1, 32, 33]), result
    assert sorted(result.stdout.splitlines()) == sorted([f"rank {each} stepped" for each in (0, 1, 32, 33)] * 2)
    four = ["torchrun", "--nproc-per-node=4", "--master-addr=127.0.0.1", "--master-port=29519"]
    _, (whole,) = command("--simulate=h100 --gpus=4", *four, MANY_RANKS, "pipeline")
    peaks = [[each["bytes"] for each in found["evidence"]["peaks"]] for found in (verdict, whole)]
    assert peaks[0] == peaks[1]
    assert peaks[0][0] < peaks[0][2]


def test_a_fault_in_a_rank_that_only_receives_is_found(command):
    result, (verdict,) = command("--simulate=h100 --world-size=8", "python", MANY_RANKS, "unanswered")
    assert (result.status, verdict["status"]) == (1, "fail")
    assert re.search("a_module_of_the_last_stage.* on rank 5", verdict["message"])


@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
def test_a_rank_that_leaves_its_group_open_ends_without_a_crash(command, level):
    words = ["env", f"TORCH_DISTRIBUTED_DEBUG={level}", "python", MANY_RANKS, "slow_exit"]
    result, (verdict,) = command("--simulate=h100 --world-size=8", *words)
    assert (result.status, verdict["status"]) == (0, "pass"), result


def test_a_large_jobs_shards_take_neither_host_memory_nor_disk(command):
    result, (verdict,) = command("--simulate=b300 --world-size=512", "python", MANY_RANKS, "sharded")
    assert verdict["status"] == "pass", result


def test_a_job_that_does_not_fit_says_by_how_much_and_what_for(command, tmp_path):
    result, (verdict,) = command("--simulate=h100", "python", WIDE_MODEL, 8)
    (peak,) = verdict["evidence"]["peaks"]
    sizes = {name: round(size / 2**30) for name, size in peak["parts"].items()}
    assert (result.status, verdict["status"], result.stdout) == (1, "fail", "stepped with 8\n" * 2), result
    assert [sizes[name] for name in ("weights", "gradients", "optimizer state", "activations")] == [8, 8, 16, 81]
    assert f"{-peak['room'] / 2**30:.1f} GiB too much" in verdict["message"]
    assert "wide_model.py:18" in peak["python_line"]
    assert re.search(r"\[W+G+O+A+\]A+", result.stderr)
    snapshot = pickle.loads((tmp_path / "report/memory.pickle").read_bytes())
    assert any("wide_model" in x["filename"] for entry in snapshot["device_traces"][0] for x in entry["frames"])


def test_a_job_that_catches_the_error_gets_it(command):
    result, (verdict, *_) = command("--simulate=h100 --steps=2", "python", WIDE_MODEL, 16, "--halve")
    assert (result.status, verdict["status"], result.stdout.splitlines()[-1]) == (0, "pass", "stepped with 4"), result


def test_try_tells_which_setting_fits_and_a_baseline_how_the_peak_changed(command, tmp_path):
    result, found = command("--simulate=h100,b200 --try=SIZE=5,8", "python", WIDE_MODEL, "{SIZE}")
    header, smaller, larger = (re.split(r"  +", line) for line in result.stderr.splitlines()[-3:])
    assert (result.status, header) == (1, ["", "H100", "B200"]), result
    assert [cell.split()[-1] for cell in smaller + larger] == ["SIZE=5", "large", "left", "SIZE=8", "large", "left"]
    assert len(list(tmp_path.glob("report/memory-*SIZE=*.pickle"))) == 4

    command("--simulate=h100 --steps=2", "python", WIDE_MODEL, 4, report="before")
    result, found = command("--simulate=h100 --steps=2 --baseline=before", "python", WIDE_MODEL, 3)
    assert [each["evidence"]["what"] for each in found if each["id"] == "check.baseline"] == ["peak GPU memory"]


def test_a_command_of_the_config_is_simulated_at_its_world_size(venv, tmp_path):
    words = json.dumps(["python", str(MANY_RANKS), "collectives"])
    write_files(tmp_path, {"imgtool.toml": f"commands.train = {{ gpu = true, world-size = 256, run = {words} }}"})
    result = imgtool("verify", "--venv", venv, "-C", tmp_path, "--arch=gb300", "--probe=simulate", "--json")
    assert "Of its 256 ranks, rank 0 ran" in result.finding("simulate.commands.train", status="pass")["message"]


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
