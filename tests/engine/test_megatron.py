"""The full stack: torch, Triton, Transformer Engine and Megatron-Core."""

import json
import shlex
import shutil

import pytest

from helpers import ALL, inside

pytestmark = [pytest.mark.engine, pytest.mark.full]

SITE = "/opt/venv/lib/python3.13/site-packages"
TARGETS = set(ALL.split(","))


@pytest.fixture(scope="module")
def built(build):
    return build(".", "--stack=megatron", "--arch", ALL)


def python(image, code, *flags):
    result = inside(image, f"python -c {shlex.quote(code)}", *flags)
    assert result.status == 0, result
    return result.stdout.splitlines()[-1]


def after(image, damage, probe, arch="9.0"):
    return inside(image, f"{damage}\nimgprobe verify --probe {probe} --arch {arch} --json")


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a GPU")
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
    assert not result.findings(level="ran-on-gpu") + result.findings(status="warn")


def test_no_cuda_library_is_stored_twice(built):
    names = inside(built[0], "find / -xdev -type f -name 'lib*.so*' -printf '%f\\n'").stdout.split()
    for library in ("libcublas.so.13", "libcudnn.so.9", "libnccl.so.2"):
        assert names.count(library) == 1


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
from imgprobe.probes import cpu_shims, te_calls, te_triton, triton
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


def test_the_names_that_only_the_gpu_steps_use_exist(built):
    code = """
import torch, transformer_engine.pytorch, transformer_engine_torch as tex
from imgprobe.probes.megatron_loop import gpt_layer_specs
layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
print(tex.DType.kFloat8E4M3.name, "out:" in tex.fp8_transpose.__doc__, "TEDotProductAttention" in repr(layer))
"""
    assert python(built[0], code) == "kFloat8E4M3 True True"


def test_the_comparison_with_a_reference_can_fail(built):
    code = """
import torch
from imgprobe.probes.reference import StepFailed, compare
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


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (f"rm {SITE}/megatron/core/datasets/helpers_cpp*.so", "helpers_cpp"),
        (f"echo 'Adam.step = lambda *a, **k: None' >>{SITE}/torch/optim/adam.py", "did not fall"),
    ],
)
def test_megatron_fails_on_a_real_fault(built, damage, said):
    assert said in after(built[0], damage, "megatron").finding("megatron.train", status="fail")["message"]
