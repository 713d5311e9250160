"""Records which attention backend ran, and why an unfused one was chosen."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import warnings
from typing import Any

import torch

from . import native, places

_TORCH_BACKENDS = {"flash": "FlashAttention", "efficient": "memory-efficient attention", "cudnn": "cuDNN attention"}
_REASONS_SHOWN = 3
_ONE_NUMBER = torch.zeros(1)
# An operator stays replaced only while its library object lives.
_libraries: list[Any] = []


@functools.cache
def _record(backend: str, is_fused: bool = True, reason: str = "") -> None:
    native.record("attention", backend, str(int(is_fused)), reason, "" if is_fused else places.current_line())


def note_operation(operation: object) -> None:
    """Call this for each operator that runs on the GPU."""
    if match := re.match(r"aten\._(?:scaled_dot_product_)?(flash|efficient|cudnn)_attention", str(operation)):
        _record(f"torch's {_TORCH_BACKENDS[match[1]]}")


def watch_torch() -> None:
    """scaled_dot_product_attention calls this operator when no fused kernel takes its inputs."""
    unfused = torch.ops.aten._scaled_dot_product_attention_math.default

    def record_and_run(*args: Any, **kwargs: Any) -> Any:
        reason = _why_not_fused(args[:6], kwargs.get("enable_gqa", False))
        _record("torch's unfused attention (SDPBackend.MATH)", False, reason)
        return unfused._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl(unfused, record_and_run, "AutogradCUDA")


def _why_not_fused(inputs: tuple[Any, ...], enable_gqa: bool) -> str:
    """The reason is empty if the program turned the fused kernels off itself."""
    cuda = torch.backends.cuda
    if not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()):
        return ""

    def ask(_: float) -> float:
        # The operator is not given the arguments that have their default values.
        parameters = cuda.SDPAParams(*inputs, *(None, 0.0, False)[len(inputs) - 3 :], enable_gqa)
        cuda.can_use_flash_attention(parameters, debug=True)
        cuda.can_use_efficient_attention(parameters, debug=True)
        return 0.0

    with warnings.catch_warnings(record=True) as said, contextlib.suppress(Exception):
        warnings.simplefilter("always")
        # torch holds its warnings until the method around them returns, and any method will do.
        _ONE_NUMBER.apply_(ask)
    reasons = (str(each.message).partition(" (Triggered internally")[0].rstrip(". ") for each in said)
    return ". ".join(list(dict.fromkeys(reasons))[:_REASONS_SHOWN]) or "No fused kernel takes these inputs"


def watch_transformer_engine() -> None:
    """Transformer Engine logs each backend that it rules out, and then the one that it selects."""
    logger = logging.getLogger("DotProductAttention")
    debug, ruled_out = logger.debug, []

    def record_and_log(message: str, *args: object, **options: Any) -> None:
        if message.startswith(("Disabling F", "Selected backend")):
            ruled_out.append((message % args if args else message).rstrip(". "))
        if message.startswith("Selected backend"):
            _record_selection(ruled_out.pop().partition("= ")[2], ruled_out)
            ruled_out.clear()
        debug(message, *args, **options)

    logger.debug = record_and_log  # type: ignore[method-assign,assignment]


def _record_selection(selected: str, ruled_out: list[str]) -> None:
    if selected.startswith("Unfused"):
        fused = [reason for reason in ruled_out if "FusedAttention" in reason][:1]
        flash = [reason for reason in ruled_out if "FlashAttention" in reason][:_REASONS_SHOWN]
        reason = ". ".join([*fused, *(flash or ["No FlashAttention that it can use is installed"])])
        was_asked_for = bool(fused) and all("NVTE_" in each for each in (*fused, *flash))
        _record("Transformer Engine's unfused attention", False, "" if was_asked_for else reason)
    elif selected != "NoBackend":
        name = "cuDNN attention" if selected.startswith("Fused") else selected
        _record(f"Transformer Engine's {name}")
