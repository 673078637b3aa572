"""Which values a tensor holds, and how often: membership, distinct values and histograms."""

from typing import Any

import torch

from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims
from hp.ops.rules.helpers.forms import pending_over, settled
from hp.ops.rules.helpers.slabs import slabs
from hp.ops.table import rule

Tensor = torch.Tensor


@rule("isin")
def isin(elements: Any, test: Any, *, invert: bool, operands: list[Layout], out: Tensor) -> Factors | Steps:
    """The elements keep their layout. Of a split test set and the answers, the smaller travels."""
    x = elements.reduced if isinstance(elements, Layout) else Layout.replicated(test.mesh, (), out.dtype)
    parts = test.reduced.without(x.split_axes) if isinstance(test, Layout) else None
    if not parts or not parts.split_axes or parts.shard_bytes * x.dtype.itemsize <= x.shard_bytes:
        return Factors([dims(x) if isinstance(elements, Layout) else None, None][: len(operands)], [dims(x)])
    answer = x.replace(dtype=out.dtype)
    found = pending_over(answer, parts.split_axes, "min" if invert else "max")

    def steps(run: Run, *xs: Tensor) -> Tensor:
        moved = map(run.move, xs, [x, parts][-len(xs) :])
        return run.move(run.local(lambda here, *shards: here.call(*shards), found, *moved), answer)

    return Steps(steps)


def _sorted_runs(here: Here, shard: Tensor) -> Any:
    """For each element, the place of its value among the shard's distinct ones; and how many those are."""
    values, order = shard.flatten().sort(stable=True)
    starts = torch.ones_like(values, dtype=torch.bool)
    starts[1:] = values[1:] != values[:-1]
    runs = torch.empty_like(order).scatter_(0, order, starts.cumsum(0) - 1)
    return runs.view(shard.shape), starts.sum().view(1)


def _distinct(here: Here, shard: Tensor, runs: Tensor) -> Any:
    runs = runs.flatten()
    counts = runs.new_zeros(here.shape).index_add_(0, runs, torch.ones_like(runs))
    return shard.new_empty(here.shape).scatter_(0, runs, shard.flatten()), counts


@rule("_unique _unique2")
def unique(x: Layout, return_inverse: bool, *, return_counts: bool | None = None) -> Steps | None:
    """Only each rank's distinct values travel, and the inverse is split as `x` is."""
    if not x.split_axes or x.dtype.is_complex:
        return None
    mesh, axes, indices = x.mesh, x.split_axes, x.reduced.replace(dtype=torch.long)

    def steps(run: Run, data: Tensor) -> Any:
        data = run.move(data, x.reduced)
        one_each = Layout.of(mesh, [Dim.chunked(mesh, mesh.count(axes), axes)], torch.long)
        runs, sizes = run.local(_sorted_runs, [indices, one_each], data)
        ragged = Layout.of(mesh, [Dim.ragged(mesh, run.read(sizes), axes)], torch.long)
        offers, counts = run.local(_distinct, [ragged.replace(dtype=x.dtype), ragged], data, runs)
        values, places = torch.unique(run.move(offers, run.layout(offers).whole), return_inverse=True)
        inverse, totals = places.new_empty(0), places.new_empty(0)
        if return_inverse:
            inverse = run.local(lambda here, mine, runs: mine[runs], indices, run.move(places, ragged), runs)
        if return_counts:
            totals = places.new_zeros(values.shape).index_add_(0, places, run.move(counts, ragged.whole))
        return (values, inverse) if return_counts is None else (values, inverse, totals)

    return Steps(steps)


@rule("histc")
def histc(x: Layout, bins: int, min: Any, max: Any) -> Steps:
    counts = Layout.of(x.mesh, [Dim.whole(bins)], x.dtype, dict.fromkeys(x.split_axes, "sum"))

    def steps(run: Run, x: Tensor) -> Tensor:
        x = settled(run, x)
        low, high = run.read(torch.stack(x.aminmax())) if min == max and x.numel() else (min, max)
        return run.local(lambda here, shard: here.call(shard, min=low, max=high), counts, x)

    return Steps(steps)


@rule("bincount")
def bincount(x: Layout, weights: Layout | None, minlength: int) -> Steps | None:
    integral = not (x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool)
    if not (x.ndim == 1 and x.numel and integral and minlength >= 0 and (weights or x).shape == x.shape):
        return None  # torch refuses it, or there is nothing to count
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    along = (x if x.split_axes else weights or x).reduced

    def kernel(here: Here, index: Tensor, terms: Tensor | None) -> Tensor:
        counts = index.new_zeros(here.shape, dtype=dtype)
        each = counts.new_ones(()).expand(index.shape) if terms is None else terms
        for bins, amounts in zip(slabs(index, 0), slabs(each, 0)):
            counts.index_add_(0, bins.long(), amounts.to(dtype))
        return counts

    def steps(run: Run, index: Tensor, terms: Tensor | None) -> Tensor:
        low, high = run.read(torch.stack(index.aminmax()))
        if low < 0:
            raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
        counts = Layout.of(x.mesh, [Dim.whole(max(high + 1, minlength))], dtype, dict.fromkeys(along.axes, "sum"))
        operands = (t if t is None else run.move(t, along.replace(dtype=t.dtype)) for t in (index, terms))
        return run.local(kernel, counts, *operands)

    return Steps(steps)
