"""Which runs a node gets, and how their figures are judged."""

import math
import os
import re
from dataclasses import replace

import pytest

from helpers import CHECKOUT
from imgprobe import findings, recipes
from imgprobe.errors import BadInput
from imgprobe.findings import Finding
from imgprobe.gpus import BY_ARCH
from imgprobe.harness.schedule import Schedule
from imgprobe.probes.megatron import run_verdicts as verdicts
from imgprobe.recipes import PRECISIONS, Setting
from imgprobe.system.devices import Device, Devices
from imgprobe.system.venvs import Venv

GOOD = [5.0, 4.0, 3.0, 2.0, 1.5, 1.0]
EVERYTHING = ["attn", "mamba", "moe_router", "moe_preprocess"]


def result(losses=GOOD, weights="abcdef"):
    return verdicts.Result(list(losses), list(weights), [0.1] * len(losses))


def test_recipes_are_chosen_as_people_type_them():
    assert recipes.select([]) == ("dense",)
    assert recipes.select(["Deterministic, moe", "moe"]) == ("moe", "deterministic")
    assert recipes.select(["moe", "all"]) == recipes.NAMES
    for wrong, said in (("dence", "Did you mean dense"), ("", "Unknown recipe ''")):
        with pytest.raises(BadInput, match=said):
            recipes.select([wrong])


@pytest.mark.parametrize(
    ("name", "arch", "dense", "micro_batch", "scopes"),
    [
        ("NVIDIA A100-SXM4-80GB", "8.0", "bf16", 4, {"bf16": None}),
        ("NVIDIA H200", "9.0", "bf16 fp8", 1, {"bf16": ["attn", "mamba"], "fp8": ["mamba"]}),
        ("NVIDIA GB200", "10.0", "bf16 fp8 mxfp8 nvfp4", 2, dict.fromkeys(["bf16", "mxfp8", "nvfp4"], EVERYTHING)),
        ("NVIDIA B300 SXM6", "10.3", "bf16 fp8 mxfp8 nvfp4", 4, dict.fromkeys(["bf16", "mxfp8", "nvfp4"], EVERYTHING)),
        ("NVIDIA GB300", "10.3", "bf16 fp8 mxfp8 nvfp4", 4, dict.fromkeys(["bf16", "mxfp8", "nvfp4"], EVERYTHING)),
    ],
)
def test_each_gpu_gets_its_own_settings(name, arch, dense, micro_batch, scopes):
    setting = Setting(BY_ARCH[arch], recipes.system_of(BY_ARCH[arch], name), te=True, mamba=True)
    assert [run.precision for run in recipes.runs("dense", setting)] == dense.split()
    moe = recipes.runs("moe", setting)
    assert {run.precision: run.options.get("cuda_graph_modules") for run in moe} == scopes
    for run in moe:
        assert (run.micro_batch, run.options["moe_router_force_load_balancing"]) == (micro_batch, True)
        assert run.env["NVTE_NORM_FWD_USE_CUDNN"] == run.env["NVTE_NORM_BWD_USE_CUDNN"] == "1"
        assert ("NCCL_IGNORE_CPU_AFFINITY" in run.env) == (" B300" in name)
        assert ("NVTE_USE_FAST_MATH" in run.env) == (run.precision == "nvfp4")


def test_what_needs_mamba_is_said_to_be_left_out():
    _, fp8 = recipes.runs("moe", Setting(BY_ARCH["9.0"], "H100", te=True))
    assert "cuda_graph_impl" not in fp8.options
    assert [what.partition(",")[0] for what in fp8.left_out] == ["Mamba layers", "CUDA graphs"]


def test_an_image_trains_the_layers_whose_kernels_it_has():
    def layers(*packages, gpu=BY_ARCH["9.0"]):
        runs = recipes.runs("moe", Setting.of(gpu, "H100", True, packages))
        return {run.pattern or run.options.get("experimental_attention_variant") for run in runs}

    assert layers("mamba-ssm") == {None}
    assert layers("mamba-ssm", "causal-conv1d") == {"ME*E"}
    assert layers("fla-core") == {None, "gdn"}
    assert layers("mamba-ssm", "causal-conv1d", "fla-core", gpu=None) == {None}


def planned(*devices, ranks=None):
    schedule = Schedule((BY_ARCH["9.0"], BY_ARCH["10.3"]), Devices(devices), ranks)
    venv = Venv("/v", "/v/bin/python", {}, {})
    schedule.add_node(venv)
    schedule.add_recipes(recipes.NAMES, venv)
    tasks = [*schedule.on_cpu, *schedule.alone]
    assert len({task.log_name for task in tasks}) == len(tasks)
    return {task.log_name: task.env["CUDA_VISIBLE_DEVICES"] for task in tasks}, schedule.skipped


def test_a_node_trains_on_its_first_gpu_and_across_all_of_them():
    gpus = [Device("NVIDIA B300", "10.3", str(index), False) for index in range(3)]
    tasks, skipped = planned(*gpus)
    assert tasks == {
        "megatron-configs-v.log": "",
        "node-sm_103-v.log": "0,1,2",
        "node-ranks-sm_103-v.log": "0,1,2",
        **{f"megatron-{name}-sm_103-v.log": "0" for name in recipes.NAMES},
        "megatron-ranks-sm_103-v.log": "0,1,2",
        "megatron-moe-ranks-sm_103-v.log": "0,1,2",
    }
    assert {finding.arch for finding in skipped} == {"9.0"}
    assert planned(*gpus, ranks=2)[0]["node-ranks-sm_103-v.log"] == "0,1"
    tasks, skipped = planned(*(replace(gpu, mig=True) for gpu in gpus))
    assert {f.id for f in skipped if f.arch == "10.3"} == {
        "node.all-reduce",
        "megatron.data-parallel",
        "megatron.expert-parallel",
    }


@pytest.mark.parametrize(
    ("losses", "said"),
    [
        ([5, 4, math.nan, 2, 1, 1], "nan at step 3"),
        ([5, 5, 5, 4.9, 4.9, 4.8], "did not fall"),
        ([1, 2, math.inf], "inf"),
    ],
)
def test_a_loss_must_be_finite_and_fall(losses, said):
    outcome = verdicts.learns(result(losses), "here")
    assert (outcome.status, said in outcome.message) == ("fail", True)
    findings.to_json([Finding("megatron.train", "fail", None, "ran-on-cpu", "", "", "x", outcome.evidence)])


@pytest.mark.parametrize(
    ("precision", "third_loss", "in_bf16", "status", "said"),
    [
        ("fp8", 3.2, GOOD, "pass", "within 4.0%"),
        ("fp8", 3.3, GOOD, "fail", "At step 3, FP8 is 6.0%"),
        ("nvfp4", 3.3, GOOD, "pass", "10% is allowed"),
        ("nvfp4", 2.4, GOOD, "fail", "12.0%"),
        ("mxfp8", 3.0, GOOD, "fail", "MXFP8 was not in use"),
        ("mxfp8", 3.1, [], "warn", "no good BF16 run"),
    ],
)
def test_a_low_precision_is_near_bf16_but_not_equal_to_it(precision, third_loss, in_bf16, status, said):
    losses = [*GOOD[:2], third_loss, *GOOD[3:]]
    outcome = verdicts.near(verdicts.learns(result(losses), "here"), losses, in_bf16, PRECISIONS[precision])
    assert (outcome.status, said in outcome.message) == (status, True)


def test_one_bit_is_a_difference_and_so_must_another_seed_be():
    other = result([loss + 0.1 for loss in GOOD], "uvwxyz")
    one_bit = result([*GOOD[:3], math.nextafter(GOOD[3], 9), *GOOD[4:]])
    assert verdicts.repeats(result(), result(), other, "here").status == "pass"
    assert verdicts.repeats(result(), one_bit, other, "here").evidence["first_difference"] == 4
    assert verdicts.repeats(result(), result(weights="abcdeX"), other, "here").evidence["first_difference"] == 6
    assert "another seed came out the same" in verdicts.repeats(result(), result(), result(), "here").message


def test_the_rank_that_is_out_of_step_is_the_one_named():
    assert verdicts.in_step([result()] * 3, "here").status == "pass"
    outcome = verdicts.in_step([result(weights="abXXXX"), result(), result()], "here")
    assert outcome.message == "After step 3, the weights of rank 0 differ from rank 1's."


@pytest.mark.parametrize(
    ("arch", "system"), [("9.0", "H100"), ("10.0", "B200"), ("10.0", "GB200"), ("10.3", "B300"), ("10.3", "GB300")]
)
def test_the_whole_nemotron_example_has_the_settings_of_its_recipe(arch, system, monkeypatch):
    source = (CHECKOUT / "examples/nemotron/pretrain.py").read_text()
    without_frameworks = re.sub(r"(?m)^(import torch|from megatron.*)$", "", source)
    for run in recipes.runs("moe", Setting(BY_ARCH[arch], system, te=True, mamba=True)):
        monkeypatch.setattr(os, "environ", env := {})
        exec(without_frameworks, example := {"__name__": "example"})
        line = " ".join(example["settings_for"](f"NVIDIA {system}", run.precision)) + " "
        assert f"--micro-batch-size {run.micro_batch} " in line
        assert re.search(r"--cuda-graph-modules ([\w ]+)", line)[1].split() == run.options["cuda_graph_modules"]
        assert env == run.env


@pytest.mark.parametrize(("more", "listed"), [({}, False), ({"fla-core": "1"}, True)])
def test_a_run_that_needs_a_package_is_among_the_skips_where_that_is_installed(more, listed):
    venv = Venv("/venv", "/venv/bin/python", {"torch": "2", "transformer-engine": "2", **more}, {})
    schedule = Schedule((BY_ARCH["10.0"],), Devices((), "there is none"), None)
    schedule.add_recipes(["moe"], venv)
    assert ("megatron.moe-gdn" in {each.id for each in schedule.skipped}) == listed
