"""The parts of a batch norm, from which torch builds SyncBatchNorm. Each sees the whole batch, however it is split."""

from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Run, Steps
from hp.ops.rules.norm import by_channel, means_over, moments, normalized
from hp.ops.rules.slabs import mapped, sums, widened
from hp.ops.table import rule

aten = torch.ops.aten
Tensor = torch.Tensor


def _others(x: Any) -> list[int]:
    """The dims apart from the channels'."""
    return [0, *range(2, x.ndim)]


def _update(run: Run, mean: Tensor, var: Tensor, count: Any) -> None:
    momentum = run.bound["momentum"]
    for name, new in (("running_mean", mean), ("running_var", var * count / (count - 1))):
        if (old := run.bound[name]) is not None:
            old.copy_(widened(old) * (1 - momentum) + new * momentum)


@rule("batch_norm_stats batch_norm_update_stats")
def statistics(x: Layout, *, op: Op) -> Steps | None:
    def steps(run: Run, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        mean, var = (t.flatten() for t in moments(x, means_over(run, _others(x))))
        if op is aten.batch_norm_stats.default:
            spread = var + run.bound["eps"]
            return mean, spread.rsqrt().where(spread != 0, 0)
        _update(run, mean, var, x.numel() // x.shape[1])
        return mean, var

    return Steps(steps) if x.numel else None


@rule("batch_norm_gather_stats batch_norm_gather_stats_with_counts")
def pooled_statistics(*, eps: float) -> Steps:
    """From those of several batches, a row for each. The input only gives the dtype."""

    def steps(run: Run, x: Tensor, means: Tensor, invstds: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        counts = run.bound["counts"] if "counts" in run.bound else means.new_full((len(means),), run.bound["count"])
        counts = counts.to(means.dtype)[:, None]
        total = counts.sum()
        mean = (means * counts).sum(0) / total
        var = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0) / total
        _update(run, mean, var, total)
        return mean, (var + eps).rsqrt()

    return Steps(steps)


@rule("batch_norm_elemt")
def normalize() -> Steps:
    def steps(run: Run, x: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor) -> Tensor:
        return mapped(run, normalized, x, *by_channel(x, mean, invstd, weight, bias))

    return Steps(steps)


@rule("batch_norm_backward_reduce")
def gradient_sums(*, input_g: bool, weight_g: bool, bias_g: bool) -> Steps:
    def steps(run: Run, grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any) -> Any:
        terms = lambda x, grad, mean: [grad, grad * (x - mean)]
        total, along = sums(run, terms, 2, _others(x), x, grad, *by_channel(x, mean)).flatten(1)
        for_input = (total, along) if input_g else (None, None)
        return *for_input, along * invstd if weight_g else None, total if bias_g else None

    return Steps(steps)


@rule("batch_norm_backward_elemt")
def input_gradient() -> Steps:
    def formula(x: Tensor, grad: Tensor, mean: Tensor, slope: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
        return (grad - (x - mean) * slope - shift) * gain

    def steps(run: Run, grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *rest: Tensor) -> Tensor:
        total, along, count = rest[0], rest[1], rest[2].sum()
        gain = invstd if weight is None else invstd * weight
        return mapped(run, formula, x, grad, *by_channel(x, mean, along * invstd.square() / count, total / count, gain))

    return Steps(steps)


def _two_statistics(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(2))


def _sums_shapes(grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *wanted: bool) -> Any:
    models = zip((mean, mean, weight, weight), (wanted[0], *wanted))
    return tuple(model.new_empty(x.shape[1]) if is_wanted else None for model, is_wanted in models)


for _name in "stats update_stats gather_stats gather_stats_with_counts".split():
    patches.give_meta_kernel(getattr(aten, f"batch_norm_{_name}").default, _two_statistics)
patches.give_meta_kernel(aten.batch_norm_elemt.default, lambda x, *_: torch.empty_like(x))
patches.give_meta_kernel(aten.batch_norm_backward_reduce.default, _sums_shapes)
patches.give_meta_kernel(aten.batch_norm_backward_elemt.default, lambda grad, x, *_: torch.empty_like(x))
