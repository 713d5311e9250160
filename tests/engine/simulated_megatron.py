"""Run on a simulated B300 in the megatron image, with the name of a function. It prints the result as JSON."""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from megatron.core.ssm import mamba_mixer

from imgprobe import recipes
from imgprobe.gpus import BY_ARCH
from imgprobe.harness.rank import RankContext
from imgprobe.harness.steps import StepFailed
from imgprobe.probes.common import process_group
from imgprobe.probes.megatron import model_setup, training_loop

B300 = recipes.Setting(BY_ARCH["10.3"], "B300", te=True)


def mamba_layers(place, device):
    # mamba-ssm's kernels are not in the image. Its norm is the one part of it that building a layer needs.
    mamba_mixer.HAVE_MAMBA_SSM = True
    mamba_mixer.RMSNormGated = lambda size, **options: torch.nn.RMSNorm(size)
    run = recipes.runs("moe", replace(B300, mamba=True))[-1]
    config = model_setup.configure(run)
    model, optimizer, _ = training_loop.prepare(run, config, device, place)
    helper = training_loop.graph_helper(run, config, model, optimizer)
    return {
        "layers": sorted({type(module).__name__ for module in model.modules()}),
        "widths": sorted({size for name, w in model.named_parameters() if "linear_" in name for size in w.shape}),
        "graphed": len(helper.flattened_callables),
    }


def delta_net_with_another_fla(place, device):
    """A package of that name is installed, without the modules that Megatron imports from it."""
    Path(folder := tempfile.mkdtemp(), "fla.py").touch()
    sys.path.append(folder)
    run = recipes.runs("moe", replace(B300, linear_attention=True))[-1]
    try:
        training_loop.train(run, device, place)
    except StepFailed as error:
        return str(error)


def tensor_parallel(place, device):
    run = recipes.runs("dense", B300)[0]
    run = replace(run, steps=2, options={**run.options, "tensor_model_parallel_size": 2})
    return len(training_loop.train(run, device, place).losses)


rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
place = RankContext(rank, count, tempfile.gettempdir(), tempfile.mkdtemp())
result = globals()[sys.argv[1]](place, process_group.join(place, "10.3"))
if rank == 0:
    print(json.dumps(result))
