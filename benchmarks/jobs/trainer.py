"""Trains, evaluates and saves with Transformers' Trainer: moe, or liger for a Llama with Liger's kernels."""

import sys

import torch
import transformers

if sys.argv[1] == "moe":
    config = transformers.Qwen3MoeConfig(
        vocab_size=2048,
        hidden_size=1024,
        moe_intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_experts=16,
        num_experts_per_tok=4,
        output_router_logits=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained("tests/assets/llama")
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(3, 2000, (16, 1024))]
arguments = transformers.TrainingArguments(
    "saved",
    max_steps=3,
    logging_steps=1,
    per_device_train_batch_size=4,
    bf16=True,
    use_liger_kernel=sys.argv[1] == "liger",
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
trainer.train()
print(trainer.evaluate())
