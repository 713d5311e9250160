"""Calls that make Transformer Engine compile a kernel, each with what plain torch gets on the CPU.

An FP8 `Linear` is not among them: it reaches NVRTC on Hopper only, and on Blackwell would compile nothing.
"""

from __future__ import annotations

from typing import Any

from imgprobe.probes.common import comparison

# By name: TE's result, the reference, and the relative error allowed.
Results = dict[str, tuple[Any, Any, float]]

_BF16 = 2e-2


def check(results: Results) -> dict[str, float]:
    return {name: comparison.compare(name, *result) for name, result in results.items()}


def layer_norm(device: str) -> Results:
    import torch
    import transformer_engine.pytorch as te

    torch.manual_seed(0)
    hidden = 1024  # a size that TE has a tuned kernel for
    values, upstream = torch.randn(2, 64, hidden).bfloat16()
    x = values.to(device, copy=True).requires_grad_()
    y = te.LayerNorm(hidden, eps=1e-5, device=device, dtype=torch.bfloat16)(x)
    y.backward(upstream.to(device))

    plain_x = values.float().requires_grad_()
    plain_y = torch.nn.functional.layer_norm(plain_x, (hidden,), eps=1e-5)
    plain_y.backward(upstream.float())
    return {"LayerNorm": (y, plain_y, _BF16), "LayerNorm's gradient": (x.grad, plain_x.grad, _BF16)}


def fp8_transpose(device: str) -> Results:
    import torch
    import transformer_engine_torch as tex

    torch.manual_seed(0)
    # Sizes in multiples of 32 take the NVRTC path. The bytes stop short of E4M3's NaN.
    values = torch.randint(0, 0x7F, (128, 256), dtype=torch.uint8)
    return {"FP8 transpose": (tex.fp8_transpose(values.to(device), tex.DType.kFloat8E4M3, out=None), values.T, 0)}


def cross_entropy(device: str) -> Results:
    import torch
    import transformer_engine.pytorch as te

    torch.manual_seed(0)
    vocabulary = 128
    values, labels = torch.randn(2, 4, vocabulary).bfloat16(), torch.randint(0, vocabulary, (2, 4))
    logits = values.to(device, copy=True).requires_grad_()
    loss = te.parallel_cross_entropy(logits, labels.to(device))
    loss.backward(torch.ones_like(loss))

    plain_logits = values.float().requires_grad_()
    plain_loss = torch.nn.functional.cross_entropy(plain_logits.flatten(0, 1), labels.flatten(), reduction="none")
    plain_loss.sum().backward()
    return {
        "cross entropy": (loss.flatten(), plain_loss, _BF16),
        "cross entropy's gradient": (logits.grad, plain_logits.grad, _BF16),
    }


def moe_permutation(device: str) -> Results:
    import torch
    import transformer_engine.pytorch as te

    torch.manual_seed(0)
    tokens, experts, top_k = 16, 4, 2
    values = torch.randn(tokens, 64).bfloat16()
    routes = torch.zeros(tokens, experts, dtype=torch.int32).scatter_(1, torch.rand(tokens, experts).topk(top_k)[1], 1)
    permuted, row_ids = te.moe_permute(values.to(device), routes.to(device), tokens * top_k, map_type="mask")
    restored = te.moe_unpermute(permuted, row_ids, restore_shape=values.shape, map_type="mask")
    return {
        "MoE permutation": (permuted, values[routes.T.nonzero()[:, 1]], 0),
        "MoE unpermutation": (restored, top_k * values, _BF16),
    }


NVRTC_CALLS = (layer_norm, fp8_transpose)
TRITON_CALLS = (cross_entropy, moe_permutation)
