"""How far a low precision's loss strays from BF16's, simulated on a CPU. The recipes' bands rest on this.

    docker run --rm -i IMAGE python - <benchmarks/precision_bands.py

The operands of each linear layer's three matmuls are rounded to the format. NVFP4 gets neither TE's Hadamard transform
nor its stochastic rounding.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import sys
import tempfile

sys.modules["transformer_engine"] = None
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch  # noqa: E402
from megatron.core.tensor_parallel import layers  # noqa: E402

from imgprobe import gpus, recipes  # noqa: E402
from imgprobe.harness.rank import RankContext  # noqa: E402
from imgprobe.probes.common import process_group  # noqa: E402
from imgprobe.probes.megatron import cpu_shims, training_loop  # noqa: E402

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
TINY = 1e-30


def rounded(matrix, precision, gradient=False):
    matrix = matrix.float()
    if precision == "fp8":
        kind = E5M2 if gradient else E4M3
        scale = matrix.abs().max().clamp(min=TINY) / torch.finfo(kind).max
        return (matrix / scale).to(kind).float() * scale
    size, (rows, columns) = 32 if precision == "mxfp8" else 16, matrix.shape
    blocks = torch.nn.functional.pad(matrix, (0, -columns % size)).reshape(rows, -1, size)
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=TINY)
    if precision == "mxfp8":
        scale = 2 ** (largest / 448).log2().ceil()
        values = (blocks / scale).to(E4M3).float()
    else:
        overall = largest.max() / (6 * 448)
        scale = ((largest / 6 / overall).to(E4M3).float() * overall).clamp(min=TINY)
        values = E2M1[torch.bucketize((blocks / scale).abs().contiguous(), (E2M1[1:] + E2M1[:-1]) / 2)] * blocks.sign()
    return (values * scale).reshape(rows, -1)[:, :columns]


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, precision):
        context.saved = x, weight, precision
        product = rounded(x.flatten(0, -2), precision) @ rounded(weight, precision).T
        return product.to(x.dtype).reshape(*x.shape[:-1], -1)

    @staticmethod
    def backward(context, upstream):
        (x, weight, precision), upstream = context.saved, upstream.flatten(0, -2)
        for_x = rounded(upstream, precision, True) @ rounded(weight.T, precision).T
        for_weight = rounded(upstream.T, precision, True) @ rounded(x.flatten(0, -2).T, precision).T
        return for_x.to(x.dtype).reshape(x.shape), for_weight.to(weight.dtype), None


def losses(run):
    def linear(input, weight, bias=None, *args, **options):
        return Linear.apply(input, weight, run.precision) + (0 if bias is None else bias)

    if run.precision != "bf16":
        layers.linear_with_grad_accumulation_and_async_allreduce = linear
    options = {name: x for name, x in run.options.items() if name not in recipes.PRECISIONS[run.precision].options}
    on_cpu = dataclasses.replace(run, arch=None, precision="bf16", options=options)
    cpu_shims.for_megatron()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        place = RankContext(0, 1, folder, folder)
        return training_loop.train(on_cpu, process_group.join(place, None), place).losses


for recipe, arch, system in (("dense", "10.3", "B300"), ("moe", "10.3", "B300"), ("moe", "9.0", "H100")):
    runs = recipes.runs(recipe, recipes.Setting(gpus.BY_ARCH[arch], system))
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        in_bf16, *others = pool.map(losses, runs, chunksize=1)
    for run, found in zip(runs[1:], others, strict=True):
        gap = max(abs(a - b) for a, b in zip(found, in_bf16, strict=True)) / in_bf16[0]
        print(f"{run.id} on {system}: {gap:.1%}, where {recipes.PRECISIONS[run.precision].band:.0%} is allowed")
