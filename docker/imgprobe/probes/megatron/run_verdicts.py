"""Judges training runs from their figures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from imgprobe.harness.steps import Outcome
from imgprobe.recipes import Precision
from imgprobe.report import curves

# Batches differ, so a model that learns nothing still wanders by a few percent. A healthy run falls by a third.
_LEAST_FALL = 0.1
_WINDOW = 3
_NUMERICS = (
    "The kernels load but compute wrong values. Verify on another node: if it fails there too, suspect the image's "
    "TE, cuBLAS or cuDNN, and give --baseline a good report to see what changed."
)


@dataclass(frozen=True)
class Result:
    """Each list has an entry for each step."""

    losses: list[float]
    weights: list[str]
    """Each is a digest of all the weights after that step."""
    step_seconds: list[float]
    graphed_layers: int = 0
    left_out: list[str] = field(default_factory=list)


def learns(result: Result, how: str) -> Outcome:
    losses = result.losses
    evidence = {
        "losses": [loss and round(loss, 4) for loss in curves.finite(losses)],
        "step_seconds": [round(seconds, 5) for seconds in result.step_seconds],
        "graphed_layers": result.graphed_layers,
        "left_out": result.left_out,
    }
    for step, loss in enumerate(losses, 1):
        if not math.isfinite(loss):
            return Outcome(f"The loss is {loss} at step {step}, training {how}.", "fail", evidence, _NUMERICS)
    change = f"{losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps {how}"
    if sum(losses[-_WINDOW:]) > (1 - _LEAST_FALL) * sum(losses[:_WINDOW]):
        return Outcome(f"The loss did not fall by {_LEAST_FALL:.0%}: {change}.", "fail", evidence, _NUMERICS)
    graphs = f", {result.graphed_layers} of them in CUDA graphs" if result.graphed_layers else ""
    return Outcome(f"The loss fell from {change}{graphs}.", evidence=evidence)


def near(passed: Outcome, losses: Sequence[float], in_bf16: Sequence[float], precision: Precision) -> Outcome:
    """Compares a low precision with BF16, which began from the same weights and saw the same data."""
    if not in_bf16:
        message = f"{passed.message} There is no good BF16 run to compare it with."
        return replace(
            passed,
            status="warn",
            message=message,
            remedy="Fix the BF16 run of this recipe first. Its own finding says what went wrong.",
        )
    gaps = [abs(loss - other) / in_bf16[0] for loss, other in zip(losses, in_bf16, strict=True)]
    gap = max(gaps)
    evidence = {**passed.evidence, "gap_from_bf16": round(gap, 5), "band": precision.band}
    if not gap:
        message = f"Every loss equals BF16's exactly, so {precision.title} was not in use."
        return Outcome(message, "fail", evidence, "Check that this Megatron-Core supports this TE.")
    said = f"{gap:.1%} of the first loss from BF16's, where {precision.band:.0%} is allowed"
    if gap > precision.band:
        return Outcome(f"At step {gaps.index(gap) + 1}, {precision.title} is {said}.", "fail", evidence, _NUMERICS)
    return Outcome(f"{passed.message} It stays within {said}.", evidence=evidence)


def _first_difference(one: Result, other: Result) -> tuple[int, str] | None:
    pairs = zip(one.losses, other.losses, one.weights, other.weights, strict=True)
    for step, (loss, other_loss, weights, other_weights) in enumerate(pairs, 1):
        if loss.hex() != other_loss.hex():
            return step, f"the loss is {loss!r} in one and {other_loss!r} in the other"
        if weights != other_weights:
            return step, "the losses still match, but the weights do not"
    return None


def repeats(first: Result, second: Result, other_seed: Result, how: str) -> Outcome:
    outcome = learns(first, how)
    if outcome.status != "pass":
        return outcome
    evidence = {**outcome.evidence, "weights": [each.weights[-1] for each in (first, second, other_seed)]}
    if difference := _first_difference(first, second):
        step, what = difference
        message = f"Two runs with one seed first differ at step {step}: {what}. They trained {how}."
        remedy = (
            "Some kernel sums in no fixed order, or is chosen by timing. If the other models repeat, suspect the "
            "layers that only this one has. Give --baseline a good report to see which library changed."
        )
        return Outcome(message, "fail", {**evidence, "first_difference": step}, remedy)
    if first.losses == other_seed.losses or first.weights[-1] == other_seed.weights[-1]:
        message = "A run with another seed came out the same, so matching runs prove nothing here."
        return Outcome(message, "fail", evidence, "Look for code in the venv that sets the seed itself.")
    message = (
        f"Two fresh processes match bit for bit in loss and weights at all {len(first.losses)} steps {how}, "
        "and a third with another seed differs."
    )
    return Outcome(message, evidence=evidence)


def in_step(ranks: Sequence[Result], how: str) -> Outcome:
    """Data-parallel ranks see different data, so only the exchange of gradients can keep their weights equal."""
    means = [sum(losses) / len(ranks) for losses in zip(*(rank.losses for rank in ranks), strict=True)]
    outcome = learns(replace(ranks[0], losses=means), f"{how}, across {len(ranks)} ranks")
    evidence = {**outcome.evidence, "ranks": len(ranks)}
    if outcome.status != "pass":
        return replace(outcome, evidence=evidence)
    remedy = "See `node.all-reduce`. If that passes, suspect the GPU of the rank that is named."
    for step, digests in enumerate(zip(*(rank.weights for rank in ranks), strict=True), 1):
        usual = max(digests, key=digests.count)
        if odd := [f"rank {number}" for number, digest in enumerate(digests) if digest != usual]:
            message = (
                f"After step {step}, the weights of {' and '.join(odd)} differ from rank {digests.index(usual)}'s."
            )
            return Outcome(message, "fail", evidence, remedy)
    return Outcome(f"{outcome.message} Their weights stayed equal.", evidence=evidence)
