"""The BF16 kernel has code for Hopper and Blackwell. The FP8 one has a body for Hopper alone."""

import torch

ends = torch.arange(1, 5, device="cuda", dtype=torch.int32) * 512
x = torch.zeros(2048, 2048, device="cuda", dtype=torch.bfloat16)
weights = torch.zeros(4, 1024, 2048, device="cuda", dtype=torch.bfloat16)
torch._grouped_mm(x, weights.mT, offs=ends)
x, weights = x.to(torch.float8_e4m3fn), weights.to(torch.float8_e4m3fn)
scales = torch.ones(2048, device="cuda"), torch.ones(4, 1024, device="cuda")
torch._scaled_grouped_mm(x, weights.mT, *scales, offs=ends, out_dtype=torch.bfloat16)
