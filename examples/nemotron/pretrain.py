"""Pretrains the whole of Nemotron 3 Nano (30B) on mock data, with the settings for the GPU that it finds.

    torchrun --nproc-per-node 8 pretrain.py --precision mxfp8
    imgtool run --simulate gb200 --world-size 8 --steps 4 -- python pretrain.py --precision mxfp8

The settings are those of Megatron-Bridge's pull request 2662, for 16 H100s or 8 of the other GPUs. Other arguments go
to Megatron and win over these. A step has one micro batch, unless you give --global-batch-size.
"""

import argparse
import os
import sys
from functools import partial

# Libraries read some of these as they load.
os.environ.update(
    CUDA_DEVICE_MAX_CONNECTIONS="32",
    NCCL_GRAPH_REGISTER="0",
    NCCL_NVLS_ENABLE="0",
    NVTE_NORM_BWD_USE_CUDNN="1",
    NVTE_NORM_FWD_USE_CUDNN="1",
    PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
)

import torch
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, pretrain
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import language_model_loss

MODEL = """
    --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec
    --hybrid-layer-pattern MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
    --hidden-size 2688 --ffn-hidden-size 1856 --squared-relu --use-fused-weighted-squared-relu --normalization RMSNorm
    --disable-bias-linear --untie-embeddings-and-output-weights --position-embedding-type none --init-method-std 0.0173
    --num-attention-heads 32 --group-query-attention --num-query-groups 2 --kv-channels 128 --attention-backend fused
    --mamba-num-heads 64 --mamba-head-dim 64 --mamba-state-dim 128 --mamba-num-groups 8
    --num-experts 128 --moe-ffn-hidden-size 1856 --moe-shared-expert-intermediate-size 3712 --moe-router-topk 6
    --moe-router-topk-scaling-factor 2.5 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-dtype fp32 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4
    --attention-dropout 0 --hidden-dropout 0 --seq-length 8192 --max-position-embeddings 8192
    --tokenizer-type NullTokenizer --vocab-size 131072
"""
TRAINING = """
    --mock-data --num-workers 0 --no-create-attention-mask-in-dataloader --train-iters 50 --eval-iters 0
    --eval-interval 50 --log-interval 1 --lr 1.6e-3 --min-lr 1.6e-5 --lr-warmup-iters 10 --weight-decay 0.1
    --bf16 --grad-reduce-in-bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --expert-model-parallel-size 8 --moe-router-force-load-balancing --moe-grouped-gemm --moe-permute-fusion
    --cross-entropy-loss-fusion --cuda-graph-impl transformer_engine --te-rng-tracker
"""
# NVIDIA's runs use HybridEP's dispatcher and apex's fused gradient accumulation. PyPI has neither.
FROM_PYPI = "--moe-token-dispatcher-type alltoall --no-gradient-accumulation-fusion"
PRECISIONS = {
    "bf16": "",
    "fp8": "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag",
    "nvfp4": "--fp4-format e2m1 --fp4-recipe nvfp4",
}
RECOMPUTE = "--recompute-granularity selective --recompute-modules moe layernorm"
ON_HOPPER = {
    "bf16": f"--cuda-graph-modules attn mamba {RECOMPUTE}",
    "fp8": f"--cuda-graph-modules mamba {RECOMPUTE} core_attn moe_act",
}
ON_BLACKWELL = dict.fromkeys(("bf16", "mxfp8", "nvfp4"), "--cuda-graph-modules attn mamba moe_router moe_preprocess")
# A GB300's name also contains B300, so it comes first.
SYSTEMS = {
    "GB300": (4, ON_BLACKWELL),
    "B300": (4, ON_BLACKWELL),
    "GB200": (2, ON_BLACKWELL),
    "B200": (2, ON_BLACKWELL),
    "H100": (1, ON_HOPPER),
    "H200": (1, ON_HOPPER),
}


def settings_for(gpu: str, precision: str) -> list[str]:
    system = next((name for name in SYSTEMS if name in gpu), None)
    if system is None:
        sys.exit(f"There are no settings for the {gpu}. Run this on one of {', '.join(SYSTEMS)}.")
    micro_batch, by_precision = SYSTEMS[system]
    if precision not in by_precision:
        sys.exit(f"The {system} has no settings for {precision}. Give --precision one of {', '.join(by_precision)}.")
    if system == "B300":
        os.environ["NCCL_IGNORE_CPU_AFFINITY"] = "1"
    if precision == "nvfp4":
        os.environ["NVTE_USE_FAST_MATH"] = "1"
    own = f"--micro-batch-size {micro_batch} {PRECISIONS[precision]} {by_precision[precision]}"
    return f"{MODEL} {TRAINING} {FROM_PYPI} {own}".split()


def forward_step(batches, model):
    """With no tensor or pipeline parallelism, each rank reads its own batches."""
    batch = {name: tensor.cuda() for name, tensor in next(batches).items()}
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return losses, partial(language_model_loss, batch["loss_mask"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16")
    own, others = parser.parse_known_args()
    sys.argv[1:] = [*settings_for(torch.cuda.get_device_name(), own.precision), *others]
    given = arguments.parse_and_validate_args()
    model, data = argument_utils.hybrid_config_from_args(given), argument_utils.gpt_data_config_from_args(given)
    config = argument_utils.pretrain_cfg_container_from_args(given, model, data_cfg=data)
    global_vars.set_run_config(config)
    # The wheel has its dataset helper already built, and no Makefile for it.
    dataset_utils.compile_helpers = lambda: None
    build_gpt_datasets.is_distributed = True
    pretrain(config, build_gpt_datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
