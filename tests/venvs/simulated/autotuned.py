"""Tunes two Triton kernels. The first has many candidates, and only the second one's second candidate compiles."""

import torch
import triton
import triton.language as tl


def tuned(count):
    return triton.autotune([triton.Config({"NUMBER": number}) for number in range(count)], key=[])


@tuned(40)
@triton.jit
def any_will_do(target, NUMBER: tl.constexpr):
    tl.store(target, NUMBER)


@tuned(3)
@triton.jit
def choosy(target, NUMBER: tl.constexpr):
    tl.static_assert(NUMBER == 1)
    tl.store(target, NUMBER)


for kernel in (any_will_do, choosy):
    kernel[(1,)](torch.zeros(1, device="cuda"))
assert choosy.best_config.kwargs == {"NUMBER": 1}
