"""Takes one step with DeepSpeed's FusedAdam, which is compiled for the GPU that it finds."""

import torch
from deepspeed.ops.adam import FusedAdam

weight = torch.nn.Parameter(torch.ones(8, device="cuda"))
weight.grad = torch.ones_like(weight)
FusedAdam([weight]).step()
