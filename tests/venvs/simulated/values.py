"""Asserts the values of small operations, wherever a program may read them."""

from concurrent.futures import ThreadPoolExecutor

import torch

x = torch.arange(4.0, device="cuda")
assert str(x * 2) == "tensor([0., 2., 4., 6.], device='cuda:0')", str(x * 2)
assert x[x > 1].tolist() == [2, 3]
assert torch.equal(x.flip(0).sort().values, x)
with ThreadPoolExecutor() as pool:
    assert pool.submit(lambda: (x + 1).nonzero().numel()).result() == 4
draws = []
for _ in range(2):
    torch.manual_seed(1)
    draws.append(torch.rand(3, device="cuda").tolist())
assert draws[0] == draws[1] != torch.rand(3, device="cuda").tolist()

model = torch.nn.Linear(4, 1, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
for _ in range(10):
    loss = (model(x) - 5).square().sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
assert loss.item() < 0.01, loss
