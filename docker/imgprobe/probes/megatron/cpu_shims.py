"""Lets code that insists on CUDA tensors run on CPU ones. These change torch for the rest of the process."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

_FACTORIES = ("arange", "as_tensor", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros")


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def call(*args: Any, **kwargs: Any) -> Any:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return call


def redirect_tensors() -> None:
    """What is asked for on a GPU is made on the CPU."""
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = lambda *args, **kwargs: torch.cpu.current_stream()


def for_te() -> None:
    """Transformer Engine's Triton wrappers refuse a tensor that does not say it is on a GPU."""
    redirect_tensors()
    torch.Tensor.is_cuda = property(lambda self: True)


class _TorchWithOneDevice:
    def __getattr__(self, name: str) -> Any:
        return (lambda *args: torch.device("cpu")) if name == "device" else getattr(torch, name)


class _Stream(torch.cpu.Stream):  # type: ignore[misc]
    """It must be a class, since modules that are imported later name it in their annotations."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def _with_plain_sizes(exchange: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if torch.is_tensor(kwargs.get(name)):
                kwargs[name] = kwargs[name].tolist()
        return exchange(*args, **kwargs)

    return call


def for_megatron() -> None:
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_latent_attention

    redirect_tensors()
    # Its optimizer sorts parameters by type name, and knows only the torch.cuda ones.
    real_type = torch.Tensor.type

    def type_(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = type_
    # Its experts' dispatcher copies token counts to the host on a stream of its own.
    torch.cuda.Stream = _Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
    # It turns those counts into numbers only if they are on a GPU.
    torch.distributed.all_to_all_single = _with_plain_sizes(torch.distributed.all_to_all_single)
    # Its rotary embedding makes a torch.device from the current device's number.
    rotary_pos_embedding.torch = _TorchWithOneDevice()
    torch.cuda.is_current_stream_capturing = lambda: False
    # Its latent attention asks whether a tensor is of a type that only TE has.
    if getattr(multi_latent_attention, "QuantizedTensor", True) is None:
        multi_latent_attention.QuantizedTensor = ()
    # It keeps a CUDA random state for each parallel region.
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    # Here that is the CPU's state, whose every change it would warn of.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)
