"""Trains in a worker of a local Ray cluster, which finds the GPU by itself."""

import ray.train.torch
import torch
from small_gpt import Gpt, batches


def train():
    model = ray.train.torch.prepare_model(Gpt())
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in ray.train.torch.prepare_data_loader(batches(3)):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ray.train.report({"loss": loss.item()})


ray.train.torch.TorchTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=1, use_gpu=True)).fit()
