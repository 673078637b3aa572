"""Losses. A reduced loss is a pending sum of each rank's share."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hp.compat.private import Op
from hp.layout import Coords, Dim, Layout
from hp.layout.dim import Runs
from hp.ops.factors import Factors, Here, Run, Steps, dims
from hp.ops.rules.helpers.forms import blank, check_floating, dense_call, pending_over, without_meta
from hp.ops.rules.helpers.locate import locate
from hp.ops.schema import results, schema_of
from hp.ops.solver import solve
from hp.ops.table import rule

Tensor = torch.Tensor
_NONE, _MEAN = 0, 1
# What a rank ignores. It can't be the user's `ignore_index`, which may be the local index of another class.
_ELSEWHERE = 1 << 61


def _class_names(x: Layout, target: Layout) -> tuple[list[Any], list[Any]]:
    """Names for the dims of the scores and of the target."""
    samples = list(dims(target)) if x.ndim > 1 else []
    return [*samples[:1], "class", *samples[1:]], samples or [None] * target.ndim


def _own_classes(target: Tensor, classes: Dim, coords: Coords, ignore_index: int) -> Tensor:
    """The target for one rank's classes. One that is out of range stays so, for torch's kernel to refuse."""
    target = target.long()
    return locate(classes, coords, target, _ELSEWHERE)[0].masked_fill(target == ignore_index, _ELSEWHERE)


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(x: Layout, target: Layout, weight: Any, reduction: int, ignore_index: int, *, op: Op) -> Steps:
    """Each rank picks the scores of its own classes, so the scores never move."""
    check_floating(op, x)
    if target.dtype not in (torch.int64, torch.uint8) or (weight or x).dtype != x.dtype:
        raise RuntimeError(f"expected an int64 or uint8 target and weights of {x.dtype}, but got {target} and {weight}")
    scores, samples = _class_names(x, target)
    factors = Factors([scores, samples, None], [scores], like=x)
    ins = solve(factors, [x, target, weight], [blank(x.shape, x.dtype)]).in_layouts
    classes, wide = ins[0].dims[scores.index("class")], torch.promote_types(x.dtype, torch.float32)
    each = ins[1].replace(dtype=wide)

    def kernel(here: Here, x: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        own = _own_classes(target, classes, here.coords, ignore_index) if classes.axes else target
        ignored = _ELSEWHERE if classes.axes else ignore_index
        losses = here.call(x, own, None, reduction=_NONE, ignore_index=ignored)[0].view(target.shape).to(wide)
        counted = target.long() != ignore_index
        if weight is None:
            return losses, counted.to(wide)
        weights = weight[target.long() * counted].to(wide).where(counted, 0)
        return losses * weights, weights

    def steps(run: Run, *operands: Tensor) -> Any:
        moved = (t if t is None else run.move(t, layout) for t, layout in zip(operands, ins))
        losses, weights = run.local(kernel, [pending_over(each, classes.axes), each], *moved)
        if reduction == _NONE and x.ndim > 1:
            return losses, weights.new_zeros(())
        total = weights.sum()
        return losses.sum() / total if reduction == _MEAN else losses.sum(), total

    return Steps(steps)


@rule("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(grad: Layout, x: Layout, target: Layout, *, ignore_index: int) -> Factors:
    scores, samples = _class_names(x, target)

    def kernel(here: Here, grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
        classes = here.ins[1].dims[scores.index("class")]
        if not classes.axes:
            return here.call(grad, x, target, *rest)
        own = _own_classes(target, classes, here.coords, ignore_index)
        return here.call(grad, x, own, *rest, ignore_index=_ELSEWHERE)

    ins = [samples if grad.shape == target.shape else None, scores, samples, ["class"], None]
    return Factors(ins, [scores], unread=[1], like=x, kernel=kernel)


def _shares(ins: Any, outs: Any, count: int, reduction: int, backward: bool, **options: Any) -> Factors:
    """A rank's mean over its own part of `count` elements is scaled to its share of the whole mean."""

    def kernel(here: Here, *shards: Any) -> Any:
        if backward:
            return dense_call(here, shards[0] * (shards[1].numel() / count), *shards[1:])
        loss, *rest = results(here.call(*shards))
        mine = math.prod(torch.broadcast_shapes(shards[0].shape, () if "whole" in options else shards[1].shape))
        return (loss * (mine / count), *rest) if rest else loss * (mine / count)

    # The mean of nothing is NaN, which every rank must compute.
    return Factors(ins, outs, kernel=kernel if reduction == _MEAN and count else None, skip_empty=count > 0, **options)


@rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits")
def elementwise_loss(x: Layout, target: Layout, *, reduction: int, operands: list[Any], out: Any) -> Factors:
    count = math.prod(torch.broadcast_shapes(x.shape, target.shape))
    return _shares(map(dims, operands), [dims(out)], count, reduction, backward=False)


@rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward")
@rule("binary_cross_entropy_backward")
def elementwise_loss_backward(grad: Layout, x: Layout, *, reduction: int, operands: list[Any], out: Any) -> Factors:
    return _shares(map(dims, operands), [dims(out)], x.numel, reduction, backward=True)


@rule("multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward")
def margin_loss(*, op: Op, bound: dict[str, Any], operands: list[Any], target: Layout, reduction: int) -> Steps | None:
    x = bound["self"]
    backward, multilabel = "grad_output" in bound, "p" not in bound  # only the loss for one label has a power
    if x.ndim != 2 or not x.numel or target.shape != x.shape[: 1 + multilabel]:
        return None  # there is no batch to split, or torch refuses it
    shapes = [x.shape] if backward else [x.shape[: reduction == _NONE], x.shape][: 1 + multilabel]
    rows = lambda shape: ["n", "class"][: len(shape)]
    ins = [None if name == "weight" else rows(bound[name].shape) for name in schema_of(op).tensors]
    factors = _shares(ins, map(rows, shapes), x.numel, reduction, backward, whole="class")
    return without_meta(factors, operands, [blank(shape, x.dtype) for shape in shapes])


def _own_targets(targets: Tensor, lengths: Sequence[int], runs: Runs) -> Tensor:
    """Of the examples' targets laid end to end, those of some runs of examples."""
    starts = list(itertools.accumulate(lengths, initial=0))
    return torch.cat([targets[starts[a] : starts[b]] for a, b in runs])


@rule("_ctc_loss.default _ctc_loss_backward.default _cudnn_ctc_loss.default")
def ctc_loss(*, bound: dict[str, Any], operands: list[Any], log_probs: Layout, targets: Layout) -> Steps | None:
    input_lengths, target_lengths = bound["input_lengths"], bound["target_lengths"]
    backward, by_cudnn, padded = "grad" in bound, "deterministic" in bound, targets.ndim == 2
    if log_probs.ndim != 3 or not 0 < len(input_lengths) == len(target_lengths) == log_probs.shape[1]:
        return None  # torch refuses it
    steps, batch, _ = log_probs.shape
    if targets.shape[:-1] != (batch,) and targets.shape != (sum(target_lengths),):
        return None
    table = (batch, steps, 2 * max(target_lengths) + 1)

    def kernel(here: Here, *shards: Tensor) -> Any:
        runs, operands = here.ins[backward].dims[1].runs(here.coords), list(shards)
        if not padded:
            operands[1 + backward] = _own_targets(shards[1 + backward], target_lengths, runs)
        mine = lambda lengths: [n for a, b in runs for n in lengths[a:b]]
        out = here.call(*operands, input_lengths=mine(input_lengths), target_lengths=mine(target_lengths))
        # A rank's table is as wide as its own longest target needs.
        return out if backward or by_cudnn else (out[0], F.pad(out[1], (0, table[2] - out[1].shape[2])))

    ins, outs, shapes = ["_ n _", "n _" if padded else "_"], ["n", "n _ _"], [(batch,), table]
    if backward:
        ins, outs, shapes = ["n", *ins, *outs], ins[:1], [log_probs.shape]
    elif by_cudnn:  # it returns the gradient in place of the table
        outs, shapes = ["n", ins[0]], [(batch,), log_probs.shape]
    return without_meta(Factors(ins, outs, kernel=kernel), operands, [blank(size, log_probs.dtype) for size in shapes])


@rule("_ctc_loss.Tensor _ctc_loss_backward.Tensor")
def ctc_loss_with_tensor_lengths(*, op: Op) -> Steps:
    def steps(run: Run, *_: Any) -> Any:
        given = (run.read(v.reshape(-1)) if name.endswith("lengths") else v for name, v in run.bound.items())
        return op.overloadpacket.default(*given)

    return Steps(steps)


@rule("_cudnn_ctc_loss.Tensor")
def cudnn_ctc_loss_with_tensor_lengths(log_probs: Layout, targets: Layout, *, operands: list[Any]) -> Steps | None:
    """The lengths stay tensors: given lists, cuDNN takes only inputs of full length."""
    if log_probs.ndim != 3 or targets.ndim != 1 or any(t.shape != log_probs.shape[1:2] for t in operands[2:]):
        return None

    def steps(run: Run, *tensors: Tensor) -> Any:
        target_lengths = run.read(tensors[3])

        def kernel(here: Here, scores: Tensor, targets: Tensor, *lengths: Tensor) -> Any:
            runs = here.ins[0].dims[1].runs(here.coords)
            return dense_call(here, scores, _own_targets(targets, target_lengths, runs), *lengths)

        outs = [blank(shape, log_probs.dtype) for shape in (log_probs.shape[1:2], log_probs.shape)]
        return without_meta(Factors("_ n _, _, n, n -> n, _ n _", kernel=kernel), operands, outs).fn(run, *tensors)

    return Steps(steps)


@rule("_use_cudnn_ctc_loss _use_miopen_ctc_loss")
def use_cudnn_ctc_loss() -> Steps:
    """torch's own answer for the whole batch. It reads the lengths, and only the types of the other two."""

    def steps(run: Run, log_probs: Tensor, targets: Tensor, *lengths: Tensor) -> bool:
        unread = lambda t, stride: torch.empty_strided(t.shape, stride, dtype=t.dtype, device=t.device)
        plain = [torch.tensor(run.read(t), dtype=t.dtype, device=t.device) for t in lengths]
        return run.call(unread(log_probs, [0] * log_probs.ndim), unread(targets, targets.stride()), *plain)

    return Steps(steps)
