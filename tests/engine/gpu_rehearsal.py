"""Run inside the megatron image: takes the recipes' GPU path as far as it goes with no GPU.

torch is made to claim a B300, so Megatron and TE build their real layers, optimizer and CUDA graph inputs, on the CPU.
No kernel runs. It prints what was built, as JSON.
"""

import inspect
import json
import os
import sys
import tempfile
import traceback
import types

import torch
import transformer_engine.pytorch as te
from megatron.core import fp4_utils, fp8_utils
from megatron.core.ssm import mamba_mixer

from imgprobe import recipes
from imgprobe.gpus import GPUS
from imgprobe.harness.rank import RankContext
from imgprobe.probes.common import process_group
from imgprobe.probes.megatron import cpu_shims, model_setup, training_loop


def claim_a_gpu():
    cpu_shims.for_megatron()
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda *args: (10, 3)
    torch.cuda.get_device_properties = lambda *args: types.SimpleNamespace(major=10, minor=3)
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.set_stream = lambda stream: None
    te.distributed.graph_safe_rng_available = lambda: False
    te.distributed._get_cuda_rng_state = lambda **options: torch.get_rng_state()
    te.distributed._set_cuda_rng_state = lambda state, **options: torch.set_rng_state(state)
    torch.cuda.manual_seed_all = lambda seed: None
    # mamba-ssm's kernels are not in the image. Its norm is the one part of it that building a layer needs.
    mamba_mixer.HAVE_MAMBA_SSM = True
    mamba_mixer.RMSNormGated = lambda size, **options: torch.nn.RMSNorm(size)


def rehearse(run):
    os.environ.update(run.env)
    folder = tempfile.mkdtemp()
    place = RankContext(0, 1, folder, folder)
    config = model_setup.configure(run)
    model, optimizer, _ = training_loop.prepare(run, config, process_group.join(place, None), place)
    recipe = fp4_utils.get_fp4_recipe(config) if config.fp4 else config.fp8 and fp8_utils.get_fp8_recipe(config)
    built = {
        "layers": sorted({type(module).__name__ for module in model.modules()}),
        "recipe": recipe and type(recipe).__name__,
        "widths": sorted({size for name, w in model.named_parameters() if "linear_" in name for size in w.shape}),
        "digest": training_loop._digest(model, optimizer),
    }
    if config.cuda_graph_impl != "none":
        helper = training_loop.graph_helper(run, config, model, optimizer)
        samples, options = helper._get_cuda_graph_input_data()
        inspect.signature(te.graph.make_graphed_callables).bind(helper.flattened_callables, samples, **options)
        inspect.signature(helper.create_cudagraphs).bind()
        built.update(graphed=len(helper.flattened_callables), graph_input=list(samples[0][0].shape))
    return built


def in_a_child(run):
    with tempfile.TemporaryFile("w+") as answer:
        if not os.fork():
            try:
                json.dump(rehearse(run), answer)
            except Exception:
                json.dump({"error": traceback.format_exc()[-1500:]}, answer)
            answer.flush()
            os._exit(0)
        os.wait()
        answer.seek(0)
        return json.load(answer)


claim_a_gpu()
found = {
    f"{system} {run.id}{' with Mamba' * mamba}": in_a_child(run)
    for gpu in GPUS
    for system in recipes.systems(gpu)
    if system in sys.argv[1:] or not sys.argv[1:]
    for recipe in recipes.NAMES
    for mamba in (False, True)
    for run in recipes.runs(recipe, recipes.Setting(gpu, system, te=True, mamba=mamba))
    if run.pattern or not mamba
}
print(json.dumps(found))
