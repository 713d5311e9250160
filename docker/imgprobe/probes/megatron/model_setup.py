"""Turns a recipe's run into Megatron-Core's own config, layers and model."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer import transformer_config
from megatron.core.transformer.dot_product_attention import DotProductAttention

from imgprobe.harness.steps import StepFailed, Unsupported
from imgprobe.probes.megatron.training_rank import is_familiar, release
from imgprobe.recipes import PRECISIONS, Run

VOCABULARY = 128
_FORMER_NAMES = {"cuda_graph_modules": "cuda_graph_scope"}
_ACTIVATIONS = {"silu": "torch.nn.functional", "squared_relu": "megatron.core.activations"}
_VARIANTS = "megatron.core.models.gpt.experimental_attention_variant_module_specs"


def need(module: str, name: str) -> Any:
    """Something that only some releases have."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        library = "transformer_engine" if module.startswith("transformer_engine") else "megatron.core"
        if is_familiar(library):
            raise
        title = "Megatron-Core" if library == "megatron.core" else "Transformer Engine"
        raise Unsupported(f"{title} {release(library)} has no {module}.{name}.") from error


def configure(run: Run) -> Any:
    precision = PRECISIONS[run.precision]
    if precision.te_recipe and not run.te:
        raise Unsupported(f"{precision.title} needs Transformer Engine, which is not installed.")
    if precision.te_recipe:
        need("transformer_engine.common.recipe", precision.te_recipe)
    latent = run.options.get("multi_latent_attention")
    kind = need(transformer_config.__name__, "MLATransformerConfig" if latent else "TransformerConfig")
    known = {field.name for field in dataclasses.fields(kind)}
    options = {name if name in known else _FORMER_NAMES.get(name, name): x for name, x in run.options.items()}
    if unknown := sorted(options.keys() - known):
        raise Unsupported(f"Megatron-Core {release('megatron.core')} has no option {', '.join(unknown)}.")
    if name := options.get("activation_func"):
        options["activation_func"] = need(_ACTIVATIONS[name], name)
    try:
        config = kind(
            bf16=True,
            params_dtype=torch.bfloat16,
            pipeline_dtype=torch.bfloat16,
            use_cpu_initialization=not run.arch,
            transformer_impl="transformer_engine" if run.te else "local",
            **options,
        )
        if precision.te_recipe:
            width = "fp4" if "fp4" in options else "fp8"
            need(f"megatron.core.{width}_utils", f"get_{width}_recipe")(config)
    except (ValueError, AssertionError, NotImplementedError) as error:
        if is_familiar("megatron.core") and (not run.te or is_familiar("transformer_engine")):
            raise
        raise Unsupported(
            f"Megatron-Core {release('megatron.core')} refuses it: {' '.join(str(error).split())}"
        ) from None
    return config


def validate(run: Run) -> None:
    """Builds all that needs neither a device nor a process group."""
    parallel_state.set_pipeline_model_parallel_rank(0)
    parallel_state.set_pipeline_model_parallel_world_size(1)
    layers(run, configure(run))


def layers(run: Run, config: Any) -> Any:
    """Returns Megatron's specification of the model's layers."""
    if run.pattern:
        return need("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")
    if "experimental_attention_variant" in run.options:
        if not run.te:
            return _own_delta_net(config)
        return need(_VARIANTS, "get_transformer_block_with_experimental_attention_variant_spec")(config)
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=run.te)
    if config.multi_latent_attention and not run.te:
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = _LatentCore
    return block


class _LatentCore(DotProductAttention):  # type: ignore[misc]
    """Megatron's own attention takes any width of key, but not the arguments that tell TE's of it."""

    def __init__(self, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def _own_delta_net(config: Any) -> Any:
    """Megatron specifies Gated DeltaNet only with TE's layers. Here the first layer is made of Megatron's own."""
    backend = need("megatron.core.models.backends", "LocalSpecProvider")()
    delta_net = need(_VARIANTS, "get_gated_delta_net_module_spec")(config, backend)
    delta_net.submodules.in_proj = backend.column_parallel_linear()
    plain = dataclasses.replace(config, experimental_attention_variant=None)
    block = gpt_layer_specs.get_gpt_decoder_block_spec(plain, use_transformer_engine=False)
    first = block.layer_specs[0]
    parts = dataclasses.replace(first.submodules, self_attention=delta_net)
    block.layer_specs[0] = dataclasses.replace(first, submodules=parts)
    return block


def _meet_demand_for_fla(run: Run) -> list[str]:
    """Megatron demands flash-linear-attention, of which its deterministic torch backend calls nothing."""
    common = "megatron.core.ssm.gated_delta_net.common"
    if need(common, "HAVE_FLA"):
        return []
    if run.arch and importlib.util.find_spec("fla"):
        raise StepFailed(
            f"Megatron-Core {release('megatron.core')} cannot import what it needs from the flash-linear-attention "
            "that is installed, so it cannot build a Gated DeltaNet layer. Use an earlier release, such as 0.6.0."
        )
    importlib.import_module(common).HAVE_FLA = True  # type: ignore[attr-defined]
    return ["Megatron's demand for flash-linear-attention, which a real job must install"]


def build(run: Run, config: Any) -> tuple[Any, list[str]]:
    """Returns the model, and the features that were left out of it."""
    left_out = list(run.left_out)
    if "experimental_attention_variant" in run.options:
        left_out += _meet_demand_for_fla(run)
    shared = {"vocab_size": VOCABULARY, "max_sequence_length": run.sequence, "position_embedding_type": run.positions}
    if run.pattern:
        hybrid = need("megatron.core.models.hybrid.hybrid_model", "HybridModel")
        return hybrid(config, layers(run, config), hybrid_layer_pattern=run.pattern, **shared), left_out
    return GPTModel(config, layers(run, config), **shared), left_out
