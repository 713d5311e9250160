"""Asserts which values are real at any size, and that the others are plausible. Prints each case that fails."""

import resource

import torch
import triton
import triton.language as tl
from cases import assert_plausible, made_up, randn, real, run_all
from torch import nn

LARGE = (4096, 4096)


@triton.jit
def route(scores, weights, indexes):
    at = tl.arange(0, 2)
    tl.store(weights + at, tl.load(scores + at))
    tl.store(indexes + at, at)


def routed(scores, k):
    weights = scores.new_zeros(len(scores), k)
    indexes = torch.empty_like(weights, dtype=torch.int32)
    route[(1,)](scores, weights, indexes)
    return weights, indexes


def launch_unseen_kernel():
    with torch._C._DisableTorchDispatch():
        torch.ones(1, device="cuda")


@real
def random_numbers_drawn_as_dtensor_draws_them_are_real():
    draw = torch._prims.rng_prims.run_and_save_rng_state
    _, values = draw(torch.ops.aten.uniform_.default, torch.empty(100, device="cuda"), -3, -2)
    assert -3 <= values.min().item() < values.max().item() <= -2


@triton.jit
def get_num_sampled(counts):
    tl.store(counts + tl.program_id(0), 1)


@made_up
def each_request_gets_a_token():
    get_num_sampled[(2,)](counts := torch.empty(2, dtype=torch.int32, device="cuda"))
    assert counts.tolist() == [1, 1]


@made_up
def rejection_sampling_ends():
    for rows, high in ((256, 0.06), (256, 0.01), (4096, 0.06), (4096, 0.01)):
        weights = torch.empty(rows, 1024, device="cuda").normal_(0, 0.02)
        for _ in range(60):
            launch_unseen_kernel()
            is_outside = (weights < -0.06) | (weights > high)
            if not is_outside.any():
                break
            weights = torch.where(is_outside, torch.empty_like(weights).normal_(0, 0.02), weights)
        else:
            raise AssertionError(f"{rows} rows never came below {high}")


@made_up
def a_loss_from_large_logits_is_finite():
    logits = randn(4096, 32000)
    assert torch.isfinite(torch.log(torch.exp(logits - logits.max(-1, keepdim=True).values).sum(-1)).mean())
    assert (logits.log_softmax(-1)[0, :9] < 0).all()


@made_up
def gradients_pass_a_programs_own_checks():
    model = nn.Sequential(nn.Linear(2048, 2048), nn.LayerNorm(2048), nn.Linear(2048, 16)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler, losses = torch.amp.GradScaler(), set()
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(randn(1024, 2048)).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        for parameter in model.parameters():
            assert_plausible(parameter.grad)
        scaler.step(optimizer)
        scaler.update()
        losses.add(loss.item())
    assert len(losses) == 2
    assert scaler.get_scale() == 2**16


@made_up
def made_up_values_are_the_same_however_they_are_read():
    x = randn(*LARGE)
    assert x[5, 7].item() == x[5].tolist()[7] == x[:, 7].tolist()[5] == x.cpu()[5, 7].item() == x.clone()[5, 7].item()
    assert torch.equal(x, x.clone())
    assert not torch.equal(x, randn(*LARGE))
    assert "0.0000" not in str(x)
    assert "..." in str(x)
    x[3, :2] = 9
    assert x[3, :2].tolist() == [9, 9]


@made_up
def made_up_values_cause_no_nan_but_a_masks_infinity_stays():
    x = randn(*LARGE)[0, :8]
    assert torch.isfinite((x - 5).sqrt()).all()
    assert torch.isfinite((x * 1e6).half()).all()
    assert (x.masked_fill(x > 0, -torch.inf) / 2).isinf().all()


@made_up
def routing_is_even_and_its_counts_add_up():
    for tokens, experts, k in ((16384, 128, 6), (4096, 64, 2), (512, 8, 2)):
        logits = nn.Linear(4096, experts, device="cuda", dtype=torch.bfloat16)(randn(tokens, 4096).bfloat16())
        weights, chosen = logits.softmax(-1).topk(k)
        is_routed = torch.zeros_like(logits).int().scatter(1, chosen, 1).bool()
        counts = is_routed.sum(0).tolist()
        assert sum(counts) == tokens * k
        assert max(counts) < 1.5 * min(counts), counts
        assert chosen.flatten().bincount().tolist() == is_routed.float().sum(0).tolist() == counts
        assert (
            chosen.histc(experts, 0, experts).tolist() == chosen.float().histc(experts, 0, experts).tolist() == counts
        )
        assert nn.functional.one_hot(chosen, experts).sum((0, 1)).tolist() == is_routed.cumsum(0)[-1].tolist() == counts
        assert (torch.zeros_like(logits).scatter(1, chosen, weights) > 0).sum(0).tolist() == counts
        assert len(is_routed.nonzero()) == len(logits.masked_select(is_routed)) == len(logits[is_routed]) == tokens * k
        for best in (logits.argmax(-1), logits.max(-1).indices, logits.argsort(-1)[:, 0]):
            assert len(best.unique()) == experts


@made_up
def every_expert_gets_tokens_and_so_needs_memory():
    torch.cuda.empty_cache()
    x, router = randn(4096, 2048), nn.Linear(2048, 64, bias=False, device="cuda")
    experts = nn.ModuleList(nn.Linear(2048, 65536, bias=False, device="cuda") for _ in range(64))
    optimizer = torch.optim.AdamW(experts.parameters(), fused=True)
    chosen = router(x).topk(2).indices
    try:
        for expert in chosen.unique().tolist():
            experts[expert](x[(chosen == expert).any(-1)]).sum().backward()
        optimizer.step()
    except torch.OutOfMemoryError:
        return
    raise AssertionError("128 GiB fitted")


@real
def batch_norm_keeps_its_statistics():
    layer = nn.BatchNorm1d(1, momentum=1).cuda()
    assert layer(torch.tensor([[1.0], [3.0]], device="cuda")).round().tolist() == [[-1], [1]]
    assert (layer.running_mean.item(), torch.zeros(1, device="cuda").item()) == (2, 0)


@real
def large_integers_and_masks():
    x = torch.arange(3_000_000).cuda()
    assert x[-1].item() == 2_999_999
    assert torch.equal((x * 2).cpu(), torch.arange(3_000_000) * 2)
    assert x.flip(0).sort().values[7].item() == 7
    assert len(x[x % 3 == 0]) == 1_000_000
    assert torch.ones(LARGE, dtype=torch.bool, device="cuda").tril().sum().item() == 4096 * 4097 // 2
    assert torch.full((2**32,), 3, device="cuda").sum().item() == 3 * 2**32
    assert not torch.zeros(LARGE, device="cuda").any()


@real
def inference_mode():
    with torch.inference_mode():
        x = torch.arange(6).reshape(2, 3).to("cuda")
        assert x.T.contiguous().reshape(-1).float().tolist() == [0, 3, 1, 4, 2, 5]
        assert torch.where(x > 3)[1].tolist() == [1, 2]
        assert x[0, 1].item() == 1


@real
def subclasses():
    class Quantized(nn.Parameter):
        def __new__(cls, data):
            return torch.Tensor._make_subclass(cls, data, False)

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    from torch.testing._internal.two_tensor import TwoTensor

    called, x = [], torch.ones(4, device="cuda")
    assert Quantized(torch.ones(4)).data.tolist() == (Quantized(x).data * 1).tolist() == [1] * 4
    doubled = x.as_subclass(Logged) * 2
    assert called == ["mul"]
    assert doubled.tolist() == [2] * 4
    assert (TwoTensor(x, x + 1) * 2).b.tolist() == [4] * 4


@real
def small_linear_algebra_and_fft():
    q = nn.init.orthogonal_(torch.empty(64, 64, device="cuda"))
    assert torch.allclose(q @ q.T, torch.eye(64, device="cuda"), atol=1e-4)
    assert torch.linalg.eigh(torch.eye(64, device="cuda")).eigenvalues.tolist() == [1] * 64
    x = randn(32, 8, 8)
    assert torch.allclose(torch.matmul(*torch.linalg.qr(x)), x, atol=1e-4)
    assert torch.fft.rfft(torch.ones(64, device="cuda"))[0].item() == 64
    assert torch.linalg.cholesky_ex(-torch.eye(2, device="cuda")).info.item() == 1


@made_up
def large_linear_algebra_and_fft():
    for x in (randn(2048, 2048), randn(2048, 2048)[:16, :16]):
        linalg = torch.linalg
        for result in (linalg.cholesky(x), linalg.inv(x), linalg.solve(x, x), *linalg.eigh(x), *linalg.svd(x)):
            assert_plausible(result)
        assert_plausible(torch.fft.irfft(torch.fft.rfft(x)))
        assert linalg.cholesky_ex(x).info.item() == 0


@made_up
def large_tensors_take_no_host_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    weights = torch.ones(2**25, dtype=torch.uint8)
    kept = [(weights.cuda(), torch.ones(2**26, device="cuda"), randn(2**26) > 0.5) for _ in range(64)]
    assert all(each[2].any() for each in kept)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19


@real
def what_a_triton_kernel_does_not_write_stays_real():
    scores, other = torch.ones(64, 8, device="cuda"), torch.tensor([1, 2], device="cuda")
    routed(scores, 2)
    assert (scores.sum().item(), other.tolist()) == (512, [1, 2])


@made_up
def a_triton_router_gives_plausible_weights_and_even_routes():
    weights, indexes = routed(torch.ones(64, 8, device="cuda"), 2)
    assert_plausible(weights)
    assert indexes.flatten().bincount().tolist() == [16] * 8


@made_up
def a_kernels_running_maximum_becomes_finite():
    maximum = torch.full((64,), -torch.inf, device="cuda")
    for part in maximum.split(32):
        route[(1,)](randn(64, 8), part, torch.empty(2, dtype=torch.int32, device="cuda"))
    assert maximum.isfinite().all()


@made_up
def an_extensions_results_are_plausible_and_its_flags_stay_clear():
    flag = torch.zeros(1, device="cuda")
    result, total = torch.empty(99, device="cuda"), torch.zeros(99, device="cuda")
    launch_unseen_kernel()
    assert_plausible(result)
    assert_plausible(total)
    assert flag.item() == 0


@made_up
def custom_operators_take_and_give_lists():
    def forward(tensors, scores, chosen):
        result = torch.empty_like(tensors[0])
        launch_unseen_kernel()
        return [result]

    library = torch.library.Library("cases", "DEF")
    library.define("topk(Tensor[] tensors, Tensor scores, Tensor(a!) chosen) -> Tensor[]")
    library.impl("topk", forward, "CUDA")
    chosen = torch.empty(64, 2, dtype=torch.int64, device="cuda")
    assert_plausible(torch.ops.cases.topk([randn(99)], randn(64, 16), chosen)[0])
    assert chosen.flatten().bincount().tolist() == [8] * 16


@real
def values_that_are_new_since_an_unseen_kernel_are_real():
    launch_unseen_kernel()
    assert torch.tensor([1.5], device="cuda").item() == 1.5
    assert torch.tensor(range(2_200_000), device="cuda")[-1].item() == 2_199_999


run_all()
