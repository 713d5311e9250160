"""Generates text with vLLM, which compiles the model and captures CUDA graphs.

FlashInfer is turned off. With no network it builds its kernels from source, which takes minutes on a real GPU too.
"""

import os

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    model = LLM("tests/assets/llama", max_num_seqs=4, attention_backend="FLASH_ATTN")
    for answer in model.generate(["one prompt", "and a longer prompt"], SamplingParams(temperature=0.8, max_tokens=8)):
        print(answer.outputs[0].token_ids)
        assert answer.finished
