"""Fine-tunes the small Llama with TRL: lora, qlora or grpo."""

import sys

import torch
import trl
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

MODEL = "tests/assets/llama"
method = sys.argv[1]
data = load_dataset("json", data_files="tests/assets/c4_test/data.json", split="train[:64]")
common = {"output_dir": "saved", "max_steps": 3, "logging_steps": 1, "bf16": True, "per_device_train_batch_size": 4}

if method == "grpo":
    trainer = trl.GRPOTrainer(
        MODEL,
        reward_funcs=lambda completions, **_: [float(len(each)) for each in completions],
        args=trl.GRPOConfig(**common, num_generations=4, max_completion_length=16),
        train_dataset=data.map(lambda row: {"prompt": row["text"][:200]}, remove_columns="text"),
    )
else:
    loading = {}
    if method == "qlora":
        common["optim"] = "paged_adamw_8bit"
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16,
            bnb_4bit_use_double_quant=True,
        )
    trainer = trl.SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, device_map="auto", **loading),
        args=trl.SFTConfig(**common, gradient_accumulation_steps=2),
        train_dataset=data,
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
trainer.train()
