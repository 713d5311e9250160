"""The training recipes, as data: a model's shape, options for each GPU, and an environment.

They are scaled down from what Megatron-Bridge runs. Options are fields of Megatron-Core's TransformerConfig.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from imgprobe.errors import BadInput
from imgprobe.gpus import Gpu
from imgprobe.suggestions import did_you_mean

NAMES = ("dense", "moe", "deterministic")
STEPS = 20
# The releases that the options were read from. Where another refuses one, the recipe is at fault and not the image.
WRITTEN_FOR = {"megatron.core": (0, 21), "transformer_engine": (2, 21)}

Options = dict[str, Any]


@dataclass(frozen=True)
class Precision:
    title: str
    options: Options = field(default_factory=dict)
    te_recipe: str = ""
    """Its class in transformer_engine.common.recipe."""
    band: float = 0
    """How far its loss may be from BF16's at any step, as a share of BF16's first loss."""


PRECISIONS = {
    "bf16": Precision("BF16"),
    "fp8": Precision("FP8", {"fp8": "hybrid", "fp8_recipe": "tensorwise"}, "Float8CurrentScaling", 0.05),
    "mxfp8": Precision("MXFP8", {"fp8": "e4m3", "fp8_recipe": "mxfp8"}, "MXFP8BlockScaling", 0.05),
    "nvfp4": Precision("NVFP4", {"fp4": "e2m1", "fp4_recipe": "nvfp4"}, "NVFP4BlockScaling", 0.1),
}


@dataclass(frozen=True)
class Model:
    options: Options
    positions: str
    te_options: Options = field(default_factory=dict)
    """Added where the layers are Transformer Engine's."""
    mamba_pattern: str = ""
    """Its layers where Mamba is installed: M for Mamba, E for experts, * for attention."""


# Widths are multiples of 128, which NVFP4 needs.
_SHAPE = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "hidden_dropout": 0, "attention_dropout": 0}
_EXPERTS = {
    **_SHAPE,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 128,
    "moe_shared_expert_intermediate_size": 128,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_dtype": "fp32",
}
_BIASED_ROUTER = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 1e-4,
}
_SWIGLU = {"activation_func": "silu", "gated_linear_unit": True}
_TE_EXPERTS = {"moe_grouped_gemm": True, "moe_permute_fusion": True}
_MAMBA = {"mamba_num_heads": 64, "mamba_head_dim": 64, "mamba_num_groups": 8, "mamba_state_dim": 128}
_GROUPED_QUERIES = {"num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 64}
_LATENT = {
    "multi_latent_attention": True,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "kv_channels": 128,
    "qk_layernorm": True,
    "rope_type": "rope",
    "moe_layer_freq": [0, 1],
}
_DELTA_NET = {
    "experimental_attention_variant": "gdn",
    "linear_attention_freq": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "qk_layernorm": True,
}

_GPT = Model(_SHAPE, "learned_absolute")
_NEMOTRON = Model(
    {**_EXPERTS, **_BIASED_ROUTER, **_GROUPED_QUERIES, "activation_func": "squared_relu"}, "none", _TE_EXPERTS, "ME*E"
)
_QWEN_3_5 = Model({**_EXPERTS, **_SWIGLU, **_GROUPED_QUERIES, **_DELTA_NET}, "rope", _TE_EXPERTS)
_DETERMINISTIC_MODELS = {
    "moe": _NEMOTRON,
    # Moonlight
    "latent": Model({**_EXPERTS, **_BIASED_ROUTER, **_SWIGLU, **_LATENT}, "rope", _TE_EXPERTS),
    # flash-linear-attention's kernels do not repeat bit for bit.
    "gdn": replace(_QWEN_3_5, options={**_QWEN_3_5.options, "gdn_kernel_backend": "torch"}),
}


@dataclass(frozen=True)
class Row:
    """Nemotron 3 Nano's settings for one system, from Megatron-Bridge's pull request 2662."""

    micro_batch: int
    graphs: dict[str, tuple[str, ...]]
    """Each precision that it trains in, with what its CUDA graphs capture."""
    env: dict[str, str] = field(default_factory=dict)


_BLACKWELL_GRAPHS: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("bf16", "mxfp8", "nvfp4"), ("attn", "mamba", "moe_router", "moe_preprocess")
)
_MOE_ROWS = {
    "GB300": Row(4, _BLACKWELL_GRAPHS),
    "B300": Row(4, _BLACKWELL_GRAPHS, {"NCCL_IGNORE_CPU_AFFINITY": "1"}),
    "GB200": Row(2, _BLACKWELL_GRAPHS),
    "B200": Row(2, _BLACKWELL_GRAPHS),
    "H100": Row(1, {"bf16": ("attn", "mamba"), "fp8": ("mamba",)}),
}
_WITHOUT_A_ROW = Row(4, {"bf16": ()})
_MOE_ENV = {
    "NVTE_NORM_FWD_USE_CUDNN": "1",
    "NVTE_NORM_BWD_USE_CUDNN": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "NCCL_GRAPH_REGISTER": "0",
    "NCCL_NVLS_ENABLE": "0",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
}
_MOE_ENV_BY_PRECISION = {"nvfp4": {"NVTE_USE_FAST_MATH": "1"}}

# From Megatron-Bridge's pull request 6440.
DETERMINISM_ENV = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
    "NCCL_EP_HT_EM_AG_SCAN_MODE": "1",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "MAMBA_DETERMINISTIC": "1",
    "CAUSAL_CONV1D_DETERMINISTIC": "1",
}
_DETERMINISM = {"deterministic_mode": True, "cross_entropy_loss_fusion": False, "tp_comm_overlap": False}


@dataclass(frozen=True)
class Setting:
    """Where a recipe runs, and what it has to work with."""

    gpu: Gpu | None = None
    system: str = ""
    te: bool = False
    mamba: bool = False
    linear_attention: bool = False

    @staticmethod
    def of(gpu: Gpu | None, system: str, te: bool, packages: Collection[str]) -> Setting:
        mamba = "mamba-ssm" in packages and "causal-conv1d" in packages
        return Setting(gpu, system, bool(gpu) and te, mamba, "fla-core" in packages)


@dataclass(frozen=True)
class Run:
    """One training run, whole. It travels to its process as JSON."""

    id: str
    precision: str
    arch: str | None
    te: bool
    options: Options
    positions: str
    sequence: int
    micro_batch: int = 4
    pattern: str = ""
    env: dict[str, str] = field(default_factory=dict)
    seed: int = 1
    left_out: list[str] = field(default_factory=list)
    steps: int = STEPS


def select(names: Sequence[str]) -> tuple[str, ...]:
    words = [word for name in names for word in name.lower().replace(",", " ").split() or [name]]
    for word in words:
        if word not in (*NAMES, "all"):
            close = did_you_mean(word, NAMES)
            raise BadInput(f"Unknown recipe {word!r}.", f"{close}Give --recipe any of: {', '.join(NAMES)}, all.")
    return tuple(name for name in NAMES if name in (words or ["dense"]) or "all" in words)


def systems(gpu: Gpu) -> list[str]:
    """The systems with this GPU that have settings of their own."""
    return [name for name in gpu.names if name in _MOE_ROWS] or [gpu.names[0]]


def system_of(gpu: Gpu, device_name: str) -> str:
    """An H200 takes the H100's settings."""
    return max((name for name in systems(gpu) if name in device_name.upper()), key=len, default=systems(gpu)[0])


def runs(recipe: str, setting: Setting) -> list[Run]:
    """BF16 comes first, since the other precisions are held against it."""
    return list({"dense": _dense, "moe": _moe, "deterministic": _deterministic}[recipe](setting))


def group_run(recipe: str, setting: Setting, ranks: int) -> Run | None:
    """Returns the run in which several ranks train this recipe's model together, if it has one."""
    if recipe == "dense":
        return _run("data-parallel", _GPT, "bf16", setting)
    if recipe == "moe":
        run = _run("expert-parallel", _NEMOTRON, "bf16", setting)
        # Each rank has two experts of its own.
        return replace(run, options={**run.options, "expert_model_parallel_size": ranks, "num_moe_experts": 2 * ranks})
    return None


def _dense(setting: Setting) -> Iterator[Run]:
    yield _run("train", _GPT, "bf16", setting)
    for name in setting.gpu.precisions if setting.gpu else ():
        yield _run(f"dense-{name}", _GPT, name, setting)


def _moe(setting: Setting) -> Iterator[Run]:
    row = _MOE_ROWS.get(setting.system, _WITHOUT_A_ROW)
    for name, captured in row.graphs.items():
        run = _run(f"moe-{name}", _NEMOTRON, name, setting)
        options = {**run.options, "moe_router_force_load_balancing": True}
        # An empty scope would mean whole layers.
        if scope := [part for part in captured if setting.te and (run.pattern or part != "mamba")]:
            options.update(cuda_graph_impl="transformer_engine", cuda_graph_modules=scope, use_te_rng_tracker=True)
        elif setting.gpu:
            why = "they cover only Mamba layers here" if setting.te else "they need TE"
            run.left_out.append(f"CUDA graphs, since {why if captured else f'{setting.system} has no settings'}")
        env = {**_MOE_ENV, **row.env, **_MOE_ENV_BY_PRECISION.get(name, {})}
        yield replace(run, options=options, micro_batch=row.micro_batch, env=env)
    if setting.te and setting.linear_attention:
        yield _run("moe-gdn", _QWEN_3_5, "bf16", setting)


def _deterministic(setting: Setting) -> Iterator[Run]:
    for name, model in _DETERMINISTIC_MODELS.items():
        run = _run(f"deterministic-{name}", model, "bf16", setting)
        yield replace(run, options={**run.options, **_DETERMINISM}, env=DETERMINISM_ENV)


def _run(name: str, model: Model, precision: str, setting: Setting) -> Run:
    options = {**model.options, **(model.te_options if setting.te else {}), **PRECISIONS[precision].options}
    pattern = model.mamba_pattern if setting.te and setting.mamba else ""
    left_out = []
    if pattern:
        options.update(_MAMBA, num_layers=len(pattern), is_hybrid_model=True)
    elif model.mamba_pattern:
        why = "they need a GPU and TE" if setting.mamba else "mamba-ssm and causal-conv1d are not both installed"
        left_out.append(f"Mamba layers, since {why}")
    # On a GPU, attention must span several tiles for the order of its sums to matter.
    arch, sequence = (setting.gpu.arch, 512) if setting.gpu else (None, 64)
    return Run(
        f"megatron.{name}",
        precision,
        arch,
        setting.te,
        options,
        model.positions,
        sequence,
        pattern=pattern,
        left_out=left_out,
    )
