"""Trains a Llama of Llama 3 8B's shape for two steps. It knows nothing of the simulator."""

import argparse
import json
import os
import resource

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--profile", help="write the names of the kernels to this file; needs a real GPU")
options = parser.parse_args()

sharded = "RANK" in os.environ
if sharded:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
if options.profile:
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    profiler.start()
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=options.layers,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
if sharded:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())
forward = torch.compile(model) if options.compile else model
for _ in range(2):
    tokens = torch.randint(config.vocab_size, (2, 4096), device="cuda")
    loss = forward(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("loss", loss.item())
free, total = torch.cuda.mem_get_info()
figures = {
    "allocated": torch.cuda.max_memory_allocated(),
    "reserved": torch.cuda.max_memory_reserved(),
    "used": total - free,
    "host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
}
print(json.dumps(figures))
if options.profile:
    profiler.stop()
    with open(options.profile, "w") as file:
        json.dump(sorted({event.name for event in profiler.events() if event.device_type.name == "CUDA"}), file)
if sharded:
    torch.distributed.destroy_process_group()
