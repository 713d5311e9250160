"""One pretraining loop for the CPU and the GPU, made of Megatron-Core's own model, data, schedule and optimizer."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.deterministic
from megatron.core import num_microbatches_calculator, parallel_state, tensor_parallel
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.transformer.module import Float16Module

from imgprobe.harness.rank import RankContext
from imgprobe.harness.steps import StepFailed
from imgprobe.probes.common import process_group
from imgprobe.probes.megatron import model_setup
from imgprobe.probes.megatron.model_setup import VOCABULARY, need
from imgprobe.probes.megatron.run_verdicts import Result
from imgprobe.recipes import Run

# At three times this the experts' loss is chaotic: simulated FP8 strays from BF16 by 19%, where here it is 0.4%.
_LEARNING_RATE = 1e-3
# All that mock data asks of a tokenizer. Megatron's own null one is made differently in each release.
_TOKENIZER = SimpleNamespace(vocab_size=VOCABULARY, eod=VOCABULARY - 1, unique_identifiers={})


def train(run: Run, device: str, place: RankContext) -> Result:
    place.mark("building the model")
    config = model_setup.configure(run)
    model, optimizer, left_out = prepare(run, config, device, place)
    batches = _batches(run, device)
    losses: list[float] = []
    weights, seconds, graphed = [], [], 0

    def exchange_gradients(*args: Any, **kwargs: Any) -> None:
        place.mark(f"exchanging the gradients of step {len(losses) + 1}")
        finalize_model_grads(*args, **kwargs)

    config.finalize_model_grads_func = exchange_gradients
    for step in range(run.steps):
        if "cuda_graph_impl" in run.options and step == config.cuda_graph_warmup_steps:
            place.mark("capturing CUDA graphs")
            graphed = _capture(graph_helper(run, config, model, optimizer))
        place.mark(f"computing step {step + 1}", losses)
        began = time.perf_counter()
        model.zero_grad_buffer()
        optimizer.zero_grad()
        (result,) = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=batches,
            model=[model],
            num_microbatches=1,
            seq_length=run.sequence,
            micro_batch_size=run.micro_batch,
            forward_only=False,
        )
        place.mark(f"updating the weights in step {step + 1}")
        optimizer.step()
        process_group.wait_for(device)
        seconds.append(time.perf_counter() - began)
        losses.append(float(result["loss"]))
        weights.append(_digest(model, optimizer))
        print(f"step {step + 1}: loss {losses[-1]!r}, weights {weights[-1]}, {seconds[-1]:.4f} s")
    # No rank may leave while another still needs it. The group is not destroyed: that can hang on live CUDA graphs.
    place.mark("finishing")
    torch.distributed.all_reduce(torch.zeros(1, device=device))
    process_group.wait_for(device)
    return Result(losses, weights, seconds, graphed, left_out)


def prepare(run: Run, config: Any, device: str, place: RankContext) -> tuple[Any, Any, list[str]]:
    """The model, its optimizer, and what was left out of it."""
    if config.deterministic_mode:
        # Triton otherwise chooses among a kernel's variants by timing them, and they round differently.
        need("megatron.core.tuning", "install")(deterministic=True)
        torch.use_deterministic_algorithms(True)
        # That also fills new tensors with NaN, which Megatron's own training turns off again.
        torch.utils.deterministic.fill_uninitialized_memory = False
    graphs = "cuda_graph_impl" in run.options
    if graphs:
        # Capture fails if anything that it touches waits on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size, expert_model_parallel_size=config.expert_model_parallel_size
    )
    replicas = parallel_state.get_data_parallel_world_size()
    # Capturing CUDA graphs asks it how many micro batches a step has.
    num_microbatches_calculator.init_num_microbatches_calculator(
        rank=place.rank,
        rampup_batch_size=None,
        global_batch_size=run.micro_batch * replicas,
        micro_batch_size=run.micro_batch,
        data_parallel_size=replicas,
    )
    torch.manual_seed(run.seed)
    tensor_parallel.model_parallel_cuda_manual_seed(run.seed, te_rng_tracker=config.use_te_rng_tracker)
    bare, left_out = model_setup.build(run, config)
    in_bf16 = Float16Module(config, bare.to(device))
    # For graphs, Megatron's own training gives the gradients' hooks a stream of their own.
    process_group.wait_for(device)
    with torch.cuda.stream(torch.cuda.Stream()) if graphs else contextlib.nullcontext():
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), in_bf16)
    process_group.wait_for(device)
    settings = OptimizerConfig(
        optimizer="adam", lr=_LEARNING_RATE, bf16=True, params_dtype=torch.bfloat16, clip_grad=1.0
    )
    return model, get_megatron_optimizer(settings, [model]), left_out


def graph_helper(run: Run, config: Any, model: Any, optimizer: Any) -> Any:
    helper = need("megatron.core.transformer.cuda_graphs", "TECudaGraphHelper")
    return helper([model], config, seq_length=run.sequence, micro_batch_size=run.micro_batch, optimizers=[optimizer])


def _capture(helper: Any) -> int:
    # Megatron would only warn, and train on without graphs.
    if not helper.flattened_callables:
        raise StepFailed("Megatron found no layer to capture in a CUDA graph")
    helper.create_cudagraphs()
    return len(helper.flattened_callables)


def _digest(model: Any, optimizer: Any) -> str:
    """The optimizer's FP32 copies show a difference many steps before it reaches a BF16 weight."""
    digest = hashlib.sha256()
    weights = [*model.parameters(), *optimizer.get_parameters()]
    if model.config.expert_model_parallel_size > 1:
        # Each rank has its own experts, and Megatron marks their weights like this.
        shared = [weight for weight in model.parameters() if getattr(weight, "allreduce", True)]
        weights = [*shared, *(getattr(weight, "main_param", weight) for weight in shared)]
    for weight in weights:
        digest.update(weight.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _batches(run: Run, device: str) -> Iterator[dict[str, Any]]:
    config = GPTDatasetConfig(
        random_seed=run.seed,
        sequence_length=run.sequence,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        tokenizer=_TOKENIZER,
    )
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    size = run.steps * run.micro_batch * replicas
    dataset = BlendedMegatronDatasetBuilder(MockGPTDataset, [size, None, None], lambda: True, config).build()[0]
    loader = torch.utils.data.DataLoader(dataset, run.micro_batch, sampler=range(replica, size, replicas))
    return iter([{name: tensor.to(device) for name, tensor in batch.items()} for batch in loader])


def _forward(batches: Iterator[dict[str, Any]], model: Any) -> tuple[Any, Any]:
    batch = next(batches)

    def mean_loss(token_losses: Any) -> tuple[Any, dict[str, Any]]:
        loss = (token_losses.float() * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
        return loss, {"loss": loss.detach().clone()}

    return model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"]), mean_loss
