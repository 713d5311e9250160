"""FlashAttention 4 with split keys, which goes through TVM FFI, and a kernel of CuTe DSL that does not."""

import cutlass
import torch
from flash_attn.cute import flash_attn_func

q, k = (torch.randn(1, length, 8, 64, device="cuda", dtype=torch.bfloat16) for length in (128, 8192))
output, _ = flash_attn_func(q, k, k, num_splits=4)
assert output.isfinite().all()
assert output.min() < output.max()


@cutlass.cute.kernel
def fill(values: cutlass.cute.Tensor):
    values[0] = 1.0


@cutlass.cute.jit
def launch(values: cutlass.cute.Tensor):
    fill(values).launch(grid=(1, 1, 1), block=(1, 1, 1))


launch(cutlass.cute.runtime.from_dlpack(torch.empty(1, device="cuda")))
assert cutlass.utils.HardwareInfo().get_max_active_clusters(2) > 0
