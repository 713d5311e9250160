"""Generates text with vLLM's defaults, which compile the model and capture CUDA graphs."""

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model = LLM("tests/assets/llama", max_num_seqs=4)
    for answer in model.generate(["one prompt", "and a longer prompt"], SamplingParams(temperature=0.8, max_tokens=8)):
        print(answer.outputs[0].token_ids)
        assert answer.finished
