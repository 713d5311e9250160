"""One pretraining loop for the CPU and the GPU, made of Megatron-Core's own model, data, schedule and optimizer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.tokenizers import MegatronTokenizer
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

STEPS = 20
_SEQUENCE = 64
_VOCABULARY = 128
_BATCH = 4
_SEED = 1


def train(device: str, te_layers: bool, scratch: Path) -> list[float]:
    """The loss at each step."""
    # One rank, in a container that may have no interface but loopback.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(scratch / "store"), 1)
    torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(_SEED)
    tensor_parallel.model_parallel_cuda_manual_seed(_SEED)

    model = _model(device, te_layers)
    settings = OptimizerConfig(optimizer="adam", lr=3e-3, bf16=True, params_dtype=torch.bfloat16, clip_grad=1.0)
    optimizer = get_megatron_optimizer(settings, [model])
    batches = _batches(device)
    losses = []
    for _ in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        (result,) = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=batches,
            model=model,
            num_microbatches=1,
            seq_length=_SEQUENCE,
            micro_batch_size=_BATCH,
            forward_only=False,
        )
        optimizer.step()
        losses.append(float(result["loss"]))
    torch.distributed.destroy_process_group()
    return losses


def _model(device: str, te_layers: bool) -> Any:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=device == "cpu",
        transformer_impl="transformer_engine" if te_layers else "local",
        finalize_model_grads_func=finalize_model_grads,
    )
    if te_layers:
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec()
    model = GPTModel(config, layer, vocab_size=_VOCABULARY, max_sequence_length=_SEQUENCE).to(device)
    return DistributedDataParallel(config, DistributedDataParallelConfig(), Float16Module(config, model))


def _batches(device: str) -> Iterator[dict[str, Any]]:
    config = GPTDatasetConfig(
        random_seed=_SEED,
        sequence_length=_SEQUENCE,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null-text"}, vocab_size=_VOCABULARY),
    )
    sizes = [STEPS * _BATCH, None, None]
    dataset = BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: True, config).build()[0]
    for batch in torch.utils.data.DataLoader(dataset, batch_size=_BATCH):
        yield {name: tensor.to(device) for name, tensor in batch.items()}


def _forward(batches: Iterator[dict[str, Any]], model: Any) -> tuple[Any, Any]:
    batch = next(batches)

    def mean_loss(token_losses: Any) -> tuple[Any, dict[str, Any]]:
        loss = (token_losses.float() * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
        return loss, {"loss": loss.detach().clone()}

    return model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"]), mean_loss
