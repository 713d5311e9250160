"""Makes the data, the tokenizer and the small Llama that the jobs would otherwise download."""

import json
import random
import string
import sys
from pathlib import Path

import tokenizers
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

folder = Path(sys.argv[1])
random.seed(0)
torch.manual_seed(0)
words = ["".join(random.choices(string.ascii_lowercase, k=random.randint(2, 8))) for _ in range(2000)]
texts = [" ".join(random.choices(words, k=random.randint(150, 400))) for _ in range(500)]
(folder / "c4_test").mkdir(parents=True, exist_ok=True)
(folder / "c4_test/data.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

pairs = tokenizers.ByteLevelBPETokenizer()
pairs.train_from_iterator(texts, vocab_size=2000, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
pairs.save(str(folder / "pairs.json"))
tokenizer = PreTrainedTokenizerFast(
    tokenizer_file=str(folder / "pairs.json"), pad_token="<pad>", bos_token="<s>", eos_token="</s>"
)
tokenizer.save_pretrained(folder / "tokenizer")
tokenizer.save_pretrained(folder / "llama")

config = LlamaConfig(
    vocab_size=2048,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=4,
    max_position_embeddings=2048,
    pad_token_id=0,
)
LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "llama")
