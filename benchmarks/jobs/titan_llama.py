"""Starts torchtitan's trainer, and has the config that it is given."""

import torch
from torchtitan.train import main
from torchtitan_recipes.models.llama3 import llama3_70b
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def llama_70b():
    """It is torchtitan's own recipe, with the debug model's tokenizer and data."""
    config, small = llama3_70b(seq_len=8192), llama3_debugmodel()
    config.hf_assets_path, config.dataloader.dataset = small.hf_assets_path, small.dataloader.dataset
    return config


def debug_model():
    """On Hopper the default attention needs FlashAttention 3, which is not on PyPI."""
    return llama3_debugmodel(attn_backend="flex" if torch.cuda.get_device_capability()[0] == 9 else "varlen")


if __name__ == "__main__":
    main()
