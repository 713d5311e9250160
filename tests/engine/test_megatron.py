"""The full stack: torch, Triton, Transformer Engine and Megatron-Core.

MEGATRON_IMAGE may name an image of it that is already built. It is then given this checkout's imgprobe.
"""

import json
import os
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import helpers
import slurm
from helpers import ALL, CHECKOUT, file_lock, imgtool
from imgtool.launchers import in_docker

pytestmark = [pytest.mark.engine, pytest.mark.full]

SITE = "/opt/venv/lib/python3.13/site-packages"
TARGETS = set(ALL.split(","))
PREBUILT = os.environ.get("MEGATRON_IMAGE")
without_a_gpu = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a GPU")


@pytest.fixture(scope="module")
def built(build, run_folder):
    if PREBUILT:
        return PREBUILT, imgtool("verify", PREBUILT, "--user=12345:12345", "--read-only", "--json")
    # The second worker waits, finds every step cached, and reuses the first one's verification.
    with file_lock(run_folder / "megatron.lock"):
        return build(".", "--stack=megatron", "--arch", ALL)


def inside(image, script, *flags):
    current = [f"--volume={CHECKOUT}/docker/imgprobe:/opt/imgtool/lib/imgprobe:ro"] * bool(PREBUILT)
    return helpers.inside(image, script, *current, *flags)


def beside_this(name):
    return Path(__file__).with_name(name).read_text()


def python(image, code, *flags):
    result = inside(image, f"python -c {shlex.quote(code)}", *flags)
    assert result.status == 0, result
    return result.stdout.splitlines()[-1]


def after(image, damage, probe, arch="9.0"):
    return inside(image, f"{damage}\nimgprobe verify --probe {probe} --arch {arch} --json")


@without_a_gpu
def test_all_that_a_cpu_can_prove_is_proven_as_a_stranger_with_a_read_only_root(built):
    _, result = built
    assert result.finding("imports.user")["evidence"]["uid"] == 12345
    audited = {f["evidence"]["package"] for f in result.findings("audit.device-code", status="pass", arch="10.3")}
    assert {"torch", "transformer-engine-cu13", "nvidia-cudnn-cu13"} <= audited
    for id in ("triton.matmul", "te.nvrtc", "te.triton", "toolchain.nvcc", "toolchain.nvrtc"):
        assert {f["arch"] for f in result.findings(id, status="pass", level="compiled")} == TARGETS
    assert len(result.finding("te.nvrtc", arch="10.3")["evidence"]["kernels"]) == 5
    losses = result.finding("megatron.train", status="pass", level="ran-on-cpu")["evidence"]["losses"]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2
    for id in ("triton.run", "te.run", "megatron.train"):
        assert {f["arch"] for f in result.findings(id, status="skip") if "needs such a GPU" in f["message"]} == TARGETS
        assert {f["arch"] for f in result.findings(f"simulate.{id}", status="pass", level="simulated")} == TARGETS
    for name in ("torch-extension", "cute-dsl", "flash-attention-4"):
        assert {f["arch"] for f in result.findings(f"simulate.toolchain.{name}", status="pass")} == TARGETS
    assert "No training job" in result.finding("simulate.job", status="skip")["message"]
    assert not result.findings(level="ran-on-gpu")
    assert not result.findings(status="warn")
    assert result.finding("toolchain.torch-compile", arch=None)["status"] == "pass"
    assert result.finding("imports.package", subject="numpy")["status"] == "pass"


def test_no_cuda_library_is_stored_twice(built):
    names = inside(built[0], "find / -xdev -type f -name 'lib*.so*' -printf '%f\\n'").stdout.split()
    for library in ("libcublas.so.13", "libcudnn.so.9", "libnccl.so.2"):
        assert names.count(library) == 1


def test_it_has_what_megatron_lms_scripts_need(built):
    script = "make --version; python3 -m pybind11 --includes; python -c 'import psutil'"
    result = inside(built[0], f"{script}; python3-config --extension-suffix")
    assert result.stdout.splitlines()[-1].startswith(".cpython-313-"), result
    code = """
import transformer_engine.pytorch
from transformer_engine.pytorch.attention.dot_product_attention.utils import FlashAttentionUtils
print(FlashAttentionUtils.v4_is_installed)
"""
    assert python(built[0], code) == "True"


def test_the_rdma_libraries_load(built):
    code = "import ctypes; print(len([ctypes.CDLL(f'lib{name}.so.1') for name in ('ibverbs', 'mlx5', 'rdmacm')]))"
    assert python(built[0], code) == "3"


@without_a_gpu
def test_a_two_rank_torchrun_command_passes_on_the_cpu_and_simulated(built, tmp_path):
    code = (
        "import os, torch, torch.distributed as d; gpu = torch.cuda.is_available();"
        "d.init_process_group('nccl' if gpu else 'gloo');"
        "x = torch.ones(1, device=int(os.environ['LOCAL_RANK']) if gpu else 'cpu'); d.all_reduce(x); assert x == 2"
    )
    words = json.dumps(["torchrun", "--standalone", "--nproc-per-node=2", "--no-python", "python", "-c", code])
    (tmp_path / "imgtool.toml").write_text(f"[commands]\ncpu.run = {words}\ngpu = {{ run = {words}, gpu = true }}")
    result = imgtool("verify", built[0], "--probe=commands", "--probe=simulate", "--arch=10.3", "--json", cwd=tmp_path)
    assert result.finding("commands.cpu")["status"] == "pass", result
    assert result.finding("simulate.commands.gpu")["status"] == "pass", result


def test_cpu_ranks_sum_and_train_across_two_nodes_of_a_real_slurm(built, derive, tmp_path):
    with slurm.cluster(built[0], derive, tmp_path) as login_node:
        flags = "--launcher srun --nodes 2 --venv /opt/venv --probe node --probe megatron --arch 9.0 --report /tmp/out"
        result = login_node(f"{slurm.IMGTOOL} verify {flags} --json")
        assert result.status == 0, result
        for id in ("node.all-reduce", "megatron.data-parallel"):
            found = result.finding(id, subject="/opt/venv on 2 nodes")
            assert (found["status"], found["level"], found["evidence"]["ranks"]) == ("pass", "ran-on-cpu", 2)
        assert "rank 1 of 2" in login_node("cat /tmp/out/logs/node1-megatron-*").stdout
        assert len(result.findings("node.gpus")) == 2


def test_half_of_cublas_from_elsewhere_is_caught(built):
    damage = (
        "mkdir /other && cp /usr/local/cuda/lib/libcublasLt.so.13 /other && export LD_PRELOAD=/other/libcublasLt.so.13"
    )
    assert after(built[0], damage, "imports").failures() == {("imports.libraries", None)}


def test_te_imports_before_torch_does(built):
    assert python(built[0], "import transformer_engine.common; print('loaded')") == "loaded"


def test_the_gpu_steps_own_triton_calls_match_torch_under_the_interpreter(built):
    code = """
import json, torch, transformer_engine.pytorch
from imgprobe.probes import triton
from imgprobe.probes.megatron import cpu_shims
from imgprobe.probes.te import calls as te_calls, triton_kernels as te_triton
errors = triton.run_kernels("cpu").evidence["errors"]
te_triton.skip_autotuning()
cpu_shims.for_te()
for call in te_calls.TRITON_CALLS:
    errors.update(te_calls.check(call("cpu")))
print(json.dumps(errors))
"""
    errors = json.loads(python(built[0], code, "--env=TRITON_INTERPRET=1"))
    assert len(errors) == 6
    assert 0 < errors["matmul"] < 1e-3


def test_the_comparison_with_a_reference_can_fail(built):
    code = """
import torch
from imgprobe.probes.common.comparison import StepFailed, compare
refused = 0
for wrong in (torch.zeros(4), torch.full((4,), torch.nan), torch.ones(2, 2), torch.ones(4) * 1.1):
    try:
        compare("it", wrong, torch.ones(4), 0.02)
    except StepFailed:
        refused += 1
print(refused)
"""
    assert python(built[0], code) == "4"


def test_te_fails_without_a_cuda_header(built):
    assert after(built[0], "rm /usr/local/cuda/include/cuda_bf16.h", "te").failures() == {("te.nvrtc", "9.0")}


def test_te_fails_when_tritons_assembler_does(built):
    damage = f"ln -sf /bin/false {SITE}/triton/backends/nvidia/bin/ptxas-blackwell"
    assert after(built[0], damage, "te").failures() == {("te.triton", "9.0")}


def test_a_te_whose_sources_cannot_be_read_gets_a_stand_in_and_says_so(built):
    result = after(built[0], f"strip {SITE}/transformer_engine/wheel_lib/libtransformer_engine.so", "te")
    assert "stand-in" in result.finding("te.nvrtc", status="warn")["message"]


def test_te_without_its_extension_does_not_import(built):
    result = after(built[0], f"rm {SITE}/transformer_engine/wheel_lib/transformer_engine_torch*", "imports")
    assert ("imports.transformer-engine", None) in result.failures()


def test_megatron_fails_without_its_dataset_helper(built):
    result = after(built[0], f"rm {SITE}/megatron/core/datasets/helpers_cpp*.so", "megatron")
    assert "helpers_cpp" in result.finding("megatron.train", status="fail")["message"]


@without_a_gpu
def test_every_recipe_passes_with_no_gpu_and_none_claims_one(built, tmp_path):
    (tmp_path / "before.json").write_text(built[1].stdout)
    flags = ["--recipe=all", "--ranks=2", "--report", tmp_path, "--baseline", tmp_path / "before.json", "--json"]
    # The build has run the other probes, and recipes change nothing in them.
    result = imgtool("verify", built[0], "--probe=megatron", "--probe=node", *flags)
    assert result.status == 0, result
    assert not result.findings(level="ran-on-gpu")
    trained = {f["id"] for f in result.findings(status="pass", level="ran-on-cpu") if "losses" in f["evidence"]}
    repeated = {f"megatron.deterministic-{model}" for model in ("moe", "latent", "gdn")}
    assert trained == {
        "megatron.train",
        "megatron.moe-bf16",
        "megatron.data-parallel",
        "megatron.expert-parallel",
        *repeated,
    }
    for id in repeated:
        first, second, other_seed = result.finding(id, arch=None)["evidence"]["weights"]
        assert first == second != other_seed
    assert "Mamba" in result.finding("megatron.moe-bf16", arch=None)["evidence"]["left_out"][0]
    assert result.finding("node.all-reduce", status="pass")["evidence"]["bus_gb_per_second"] > 0
    assert len(result.finding("megatron.moe-config", arch="10.3", status="pass")["evidence"]["valid"]) == 6
    assert {f["arch"] for f in result.findings("megatron.dense-nvfp4", status="skip")} == {"10.0", "10.3"}

    digest = helpers.inspect(built[0])["Id"]
    assert digest in result.finding("check.image", status="pass")["evidence"]["digests"]
    assert json.loads((tmp_path / "report.json").read_text()) == result.report
    assert digest in (tmp_path / "report.md").read_text()
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("tests") == str(len(result.report["findings"]))
    log = tmp_path / "logs" / result.finding("megatron.deterministic-gdn", arch=None)["evidence"]["log_name"]
    assert log.read_text().count("step 20: loss") == 3
    assert not [f for f in result.findings("check.baseline") if "megatron.train" in f["subject"]]


@without_a_gpu
def test_gpus_that_cannot_be_used_fail_every_step_that_is_given_them(built):
    code = """
from imgprobe import findings
from imgprobe.harness import verification as verify
from imgprobe.system.devices import Device, Devices
from imgprobe.report.progress import Watcher
devices = Devices(tuple(Device("NVIDIA H100", "9.0", selector, False) for selector in "01"), "", "580.65.06", "13.0")
request = verify.Request(("/opt/venv",), probes=("node", "megatron"), recipes=("all",))
print(findings.to_json(verify.verify(request, None, devices, Watcher())))
"""
    result = inside(built[0], f"python -c {shlex.quote(code)}")
    assert {f["id"] for f in result.findings() if f["status"] != "fail"} == {"node.gpus", "node.driver"}
    failed = result.findings(status="fail", arch="9.0", level="ran-on-gpu")
    assert " ".join(f["id"].partition(".")[2] for f in failed) == (
        "all-reduce compute compute train dense-fp8 data-parallel moe-bf16 moe-fp8 "
        "expert-parallel deterministic-moe deterministic-latent deterministic-gdn"
    )
    assert all("NVIDIA driver" in f["message"] for f in failed), result


def with_faults(image, faults, *flags):
    """`faults` maps part of a run's command line to what goes wrong in it."""
    code = f"FAULTS = {faults!r}\n{beside_this('training_faults.py')}"
    script = f"""
    printf %s {shlex.quote(code)} >>{SITE}/torch/optim/adam.py
    printf %s {shlex.quote(beside_this("hurried_clock.py"))} >{SITE}/hurried_clock.py
    echo import hurried_clock >{SITE}/hurried_clock.pth
    """
    return inside(image, script + f"imgprobe verify --arch 10.3 --json {shlex.join(flags)}")


def test_each_fault_in_training_is_its_own_finding_and_the_rest_still_report(built):
    faults = {
        "megatron.train": "nan",
        "megatron.moe-bf16": "no_learning",
        "megatron.deterministic-moe": "noise",
        "megatron.deterministic-latent": "segfault",
        "megatron.deterministic-gdn": "hang",
        "megatron.data-parallel": "rank_1_dies",
        "node:all_reduce": "wrong_sum",
    }
    flags = ["--recipe=all", "--ranks=2", "--timeout=600", "--probe=megatron", "--probe=node", "--probe=imports"]
    result = with_faults(built[0], faults, *flags)
    said = {f["id"]: f["message"] for f in result.findings(status="fail")}
    expected = {
        "megatron.train": "The loss is nan at step 8",
        "megatron.moe-bf16": "did not fall",
        "megatron.deterministic-moe": "first differ at step 7",
        "megatron.deterministic-latent": "died (SIGSEGV) while updating the weights in step 7",
        "megatron.deterministic-gdn": "hung while updating the weights in step 7, and was killed after 600 s",
        "megatron.data-parallel": "rank 1 of 2 died (SIGKILL)",
        "node.all-reduce": "1 of 1048576 sums are wrong",
    }
    assert said.keys() == expected.keys(), result
    assert {id: words for id, words in expected.items() if words in said[id]} == expected, said
    assert "in hang" in result.finding("megatron.deterministic-gdn", status="fail")["evidence"]["log"]
    assert result.status == 1
    assert result.finding("imports.megatron-core")["status"] == "pass"
    assert result.finding("megatron.moe-config")["status"] == "pass"


def test_ranks_whose_weights_drift_apart_are_caught(built):
    result = with_faults(built[0], {"megatron.data-parallel": "noise"}, "--ranks=2", "--probe=megatron")
    assert result.failures() == {("megatron.data-parallel", None)}
    assert "After step 7, the weights of rank 1" in result.finding("megatron.data-parallel")["message"]


def test_a_release_that_lacks_an_option_is_a_skip_with_the_reason_and_a_damaged_one_fails(built):
    damage = f"""
    sed -i '/^    moe_router_force_load_balancing:/s/: bool//' {SITE}/megatron/core/transformer/transformer_config.py
    sed -i 's/transformer_engine.common.recipe.NVFP4BlockScaling/None/' {SITE}/megatron/core/fp4_utils.py
    """
    verify = "imgprobe verify --probe megatron --recipe dense,moe --arch 10.3 --json"
    result = inside(built[0], damage + verify)
    assert result.failures() == {("megatron.dense-config", "10.3")}
    for id, arch in (("megatron.moe-config", "10.3"), ("megatron.moe-bf16", None)):
        assert "no option moe_router_force_load_balancing" in result.finding(id, arch=arch, status="skip")["message"]


def simulated(image, function, ranks=1):
    source = shlex.quote(beside_this("simulated_megatron.py"))
    script = f"export PYTHONPATH=$PYTHONPATH:{in_docker.FOLDER}; printf %s {source} >/tmp/job.py"
    launcher = f"torchrun --nproc-per-node {ranks}" if ranks > 1 else "python"
    command = ["sh", "-ec", f"{script}; {launcher} /tmp/job.py {function}"]
    result = imgtool("run", "--simulate=b300", f"--gpus={ranks}", image, "--", *command)
    assert result.status == 0, result
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


@without_a_gpu
def test_every_recipe_and_precision_runs_on_each_simulated_gpu(built):
    result = imgtool("verify", built[0], "--probe=simulate", "--recipe=all", "--json")
    assert result.status == 0, result
    runs = {
        (f["id"].removeprefix("simulate.megatron."), f["arch"]): f
        for f in result.findings()
        if "options" in f["evidence"]
    }
    common = ["train", "dense-fp8", "data-parallel", "moe-bf16", "expert-parallel"]
    common += [f"deterministic-{model}" for model in ("moe", "latent", "gdn")]
    blackwell = [*common, "dense-mxfp8", "dense-nvfp4", "moe-mxfp8", "moe-nvfp4"]
    expected = {"9.0": [*common, "moe-fp8"], "10.0": blackwell, "10.3": blackwell}
    assert runs.keys() == {(name, arch) for arch, names in expected.items() for name in names}
    assert {(f["status"], f["level"]) for f in runs.values()} == {("pass", "simulated")}, result
    for (name, arch), finding in runs.items():
        evidence = finding["evidence"]
        assert evidence["kernels"]["transformer-engine-cu13"] > 0
        assert "losses" not in evidence
        captures = name.startswith("moe-") and (name, arch) != ("moe-fp8", "9.0")
        assert (evidence["graphed_layers"], evidence["graphs"] > 0) == (2 * captures, captures), name
        assert len(evidence["peaks"]) == (2 if name.endswith("parallel") else 1)
    # Each low precision has kernels of its own.
    counts = [runs[name, "10.3"]["evidence"]["kernels"]["transformer-engine-cu13"] for name in ("train", "dense-nvfp4")]
    assert counts[0] < counts[1]


@without_a_gpu
def test_a_library_that_refuses_the_gpu_fails_only_its_simulation(built):
    refusal = (
        "import torch; assert not torch.cuda.is_available() or torch.cuda.get_device_capability() < (10, 3), 'too new'"
    )
    damage = f"echo {shlex.quote(refusal)} >>{SITE}/megatron/core/__init__.py"
    result = after(built[0], damage, "simulate", "10.3")
    assert ("simulate.megatron.train", "10.3") in result.failures()
    assert "too new" in result.finding("simulate.megatron.train")["message"]
    assert result.finding("simulate.te.run")["status"] == "pass"


def test_tensor_parallelism_runs_under_torchrun_on_two_simulated_gpus(built):
    steps, summary = simulated(built[0], "tensor_parallel", ranks=2)
    assert steps == 2
    assert "rank 1: " in summary


def test_the_mamba_layers_are_built_for_nvfp4_and_cuda_graphs(built):
    model, _ = simulated(built[0], "mamba_layers")
    assert {"MambaMixer", "TEDotProductAttention"} <= set(model["layers"])
    assert not any(width % 128 for width in model["widths"])
    assert model["graphed"] == 4


def test_a_flash_linear_attention_that_megatron_cannot_import_is_named(built):
    said, _ = simulated(built[0], "delta_net_with_another_fla")
    assert "cannot import what it needs from the flash-linear-attention" in said


def test_a_module_that_is_imported_after_the_cpu_shims_can_name_a_stream_in_an_annotation(built):
    code = """
import sys, torch
sys.modules["transformer_engine"] = None
from imgprobe.probes.megatron import cpu_shims
cpu_shims.for_megatron()
print(isinstance(torch.cuda.Stream(priority=-1), torch.cuda.Stream | None))
"""
    assert python(built[0], code) == "True"


def test_megatrons_own_validator_accepts_the_determinism_settings(built):
    code = """
import json, os, torch
from megatron.training import determinism
from imgprobe import gpus, recipes
from imgprobe.probes import node
from imgprobe.probes.megatron import model_setup
for run in recipes.runs("deterministic", recipes.Setting(gpus.BY_ARCH["10.3"], "B300", te=True)):
    os.environ.update(run.env)
    determinism.apply_determinism_to_args(model_setup.configure(run))
completed = dict(run.env)
determinism.apply_determinism_env(completed)
try:
    determinism.apply_determinism_env({**run.env, "NCCL_ALGO": "Tree"})
except AssertionError:
    print(json.dumps([completed == run.env, node.multiply("cpu").status]))
"""
    assert json.loads(python(built[0], code)) == [True, "pass"]
