"""Trains with the ZeRO stage that the last argument gives. DeepSpeed compiles its FusedAdam as it starts."""

import sys

import deepspeed
from small_gpt import Gpt, batches

config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "zero_optimization": {"stage": int(sys.argv[-1]), "overlap_comm": True},
}
model = Gpt()
engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
assert isinstance(optimizer.optimizer, deepspeed.ops.adam.FusedAdam)
for tokens in batches(3):
    loss = engine(tokens.to(engine.device))
    engine.backward(loss)
    engine.step()
    print(loss.item())
engine.save_checkpoint("saved")
