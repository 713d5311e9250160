"""Trains 8 GiB of weights with AdamW for ever. The argument is how many GiB each layer's activations take."""

import sys

import torch

model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384, bias=False, device="cuda") for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
size = int(sys.argv[1])
while True:
    if "--halve" in sys.argv:
        try:
            model(torch.ones(size * 16384, 16384, device="cuda")).sum().backward()
        except RuntimeError:
            size //= 2
            continue
    else:
        model(torch.ones(size * 16384, 16384, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    print("stepped with", size)
