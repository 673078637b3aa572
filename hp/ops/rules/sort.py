"""Sorting, the k largest, order statistics, and searching what is sorted."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims, wrap_dim
from hp.ops.rules.helpers.forms import along, reduced_dims, reduction, with_whole
from hp.ops.rules.helpers.locate import whole_index
from hp.ops.rules.helpers.slabs import roomiest, slabs
from hp.ops.schema import schema_of
from hp.ops.solver import solve
from hp.ops.table import rule

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def _on_rows(rows: Layout, outs: Sequence[Layout]) -> Steps:
    """The op in a layout that has its dim whole, and then its results moved to `outs`."""
    return Steps(lambda run, x: tuple(map(run.move, run.call(run.move(x, rows)), outs)))


@rule("sort")
def sort(x: Layout, *, dim: int, out: Any) -> Factors | Steps:
    d = wrap_dim(dim, x.ndim)
    if not x.ndim or not x.dims[d].axes:
        return along(x, d, outs=2)
    return _on_rows(with_whole(x, d), [x.reduced.replace(dtype=y.dtype) for y in out])


@rule("median.dim nanmedian.dim mode kthvalue")
def order_statistic(x: Layout, *, dim: int, keepdim: bool, out: Any) -> Factors | Steps:
    factors = reduction(x, reduced_dims(x, dim), keepdim, 2, whole=dims(x)[dim])
    if not x.ndim or (rows := with_whole(x, wrap_dim(dim, x.ndim))) is x.reduced.without(x.dims[dim].axes):
        return factors
    return _on_rows(rows, solve(factors, [x], out).out_layouts)


def _ordered_bits(x: torch.Tensor) -> torch.Tensor:
    """Integers whose low bytes, read as one unsigned number, are in the order of the values."""
    sign = -1 << 8 * x.element_size() - 1
    if not x.is_floating_point():
        return x.long() ^ (sign if x.is_signed() else 0)
    bits = x.view(_INTEGERS[x.element_size()])
    return torch.where(bits < 0, ~bits, bits ^ sign).long()


def _from_ordered_bits(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    sign = -1 << 8 * dtype.itemsize - 1
    if not dtype.is_floating_point:
        return (bits ^ (sign if dtype.is_signed else 0)).to(dtype)
    return torch.where(bits & sign == 0, ~bits, bits ^ sign).to(_INTEGERS[dtype.itemsize]).view(dtype)


@rule("median.default nanmedian.default")
def median(x: Layout, *, op: Op) -> Factors | Steps:
    """The median is found a byte at a time, from counts of the values that agree with it so far."""
    name = schema_of(op).name
    if not (x.numel and x.split_axes):
        return reduction(x, list(range(x.ndim)), False, whole=dims(x))
    if x.dtype == torch.bool or x.dtype.is_complex:
        raise NotImplementedError(f'"{name}" not implemented for {x.dtype}')
    histogram = Layout.of(x.mesh, [Dim.whole(256)], torch.int64, dict.fromkeys(x.split_axes, "sum"))

    def count(known: int, here: Here, shard: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        """How often each value of the next byte follows the `known` bytes that have been `found`."""

        def in_slab(slab: torch.Tensor) -> torch.Tensor:
            bits = _ordered_bits(slab) >> 8 * (x.dtype.itemsize - 1 - known)
            running = ((bits >> 8).bitwise_and_(256**known - 1) == found) & ~slab.isnan()
            return found.new_zeros(256).index_add_(0, bits.bitwise_and_(255).flatten(), running.flatten().long())

        return functools.reduce(torch.add, map(in_slab, slabs(shard, roomiest(shard))))

    def finish(here: Here, found: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        value = _from_ordered_bits(found, x.dtype)
        has_value = numbers == x.numel if name == "median" else numbers > 0
        return value.where(has_value, math.nan) if x.dtype.is_floating_point else value

    def steps(run: Run, data: torch.Tensor) -> torch.Tensor:
        data, found = run.move(data, x.reduced), data.new_zeros((), dtype=torch.int64)
        for known in range(x.dtype.itemsize):
            counts = run.move(run.local(functools.partial(count, known), histogram, data, found), histogram.reduced)
            if not known:
                numbers = counts.sum()  # of the values that aren't NaN
                place = (numbers - 1) // 2
            below = counts.cumsum(0) <= place
            place, found = place - (counts * below).sum(), (found << 8) | below.sum()
        return run.local(finish, Layout.replicated(x.mesh, (), x.dtype), found, numbers)

    return Steps(steps)


def _best(shard: torch.Tensor, k: int, d: int, largest: bool) -> torch.Tensor:
    """The indices of the k best. Of those that tie for the last place, the first get in."""
    values, indices = shard.topk(k, d, largest)
    if not k:
        return indices
    last, size = values.narrow(d, k - 1, 1), shard.shape[d]
    tied = lambda t: (t == last) | (t.isnan() & last.isnan())
    firsts, start = [], 0
    for slab in slabs(shard, d):
        places = torch.arange(start, start + slab.shape[d], device=shard.device).view(-1, *[1] * (shard.ndim - d - 1))
        firsts.append(places.where(tied(slab), size).topk(min(k, len(places)), d, largest=False).values)
        start += len(places)
    first = firsts[0] if len(firsts) == 1 else torch.cat(firsts, d).topk(k, d, largest=False).values
    open_slot = tied(values)
    return first.gather(d, (open_slot.cumsum(d) - 1).clamp(min=0)).where(open_slot, indices)


@rule("topk")
def topk(x: Layout, k: int, dim: int, largest: bool) -> Factors | Steps:
    """Across a split dim each rank offers its k best, and ties go to the lowest index.

    The order in which torch breaks ties is unspecified and depends on the whole row. Where the row takes no more
    bytes than the candidates and their indices would, it travels instead, and ties fall exactly as in torch.
    """
    d = wrap_dim(dim, x.ndim)
    if not 0 <= k <= (x.shape[d] if x.ndim else 1):
        raise RuntimeError("selected index k out of range")
    if not x.ndim or not (split := x.dims[d]).axes or k * (x.dtype.itemsize + 8) >= split.longest * x.dtype.itemsize:
        return along(x, d, outs=2)
    counts = [min(k, split.length(coords)) for coords in x.mesh.coords(split.axes)]

    def pair(dim: Dim) -> list[Layout]:
        return [x.reduced.with_dim(d, dim).replace(dtype=dtype) for dtype in (x.dtype, torch.long)]

    def offer(here: Here, shard: torch.Tensor) -> Any:
        chosen = _best(shard, here.shape[d], d, largest)
        return shard.gather(d, chosen), whole_index(split, here.coords, chosen) if chosen.numel() else chosen

    def choose(here: Here, values: torch.Tensor, indices: torch.Tensor) -> Any:
        indices, order = indices.sort(d)
        values, order = values.gather(d, order).sort(dim=d, descending=largest, stable=True)
        return values.narrow(d, 0, k).clone(), indices.gather(d, order.narrow(d, 0, k))

    def steps(run: Run, data: torch.Tensor) -> Any:
        offers = run.local(offer, pair(Dim.ragged(x.mesh, counts, split.axes)), run.move(data, x.reduced))
        return run.local(choose, pair(Dim.whole(k)), *map(run.move, offers, pair(Dim.whole(sum(counts)))))

    return Steps(steps)


@rule("searchsorted")
def searchsorted(sequence: Layout, values: Any, *, bound: dict[str, Any], operands: list[Any]) -> Factors:
    batch = dims(sequence)[:-1]
    result = [*batch, "values"] if batch else dims(values, "v")
    # Places in the parts of a sorted sequence add up. Not so with a sorter, nor with NaN, which misleads the search.
    searched = [*batch, None if bound.get("sorter") or sequence.dtype.is_floating_point else "sorted"]
    ins = [searched, result, searched] if len(operands) == 3 else [searched, searched]
    return Factors(ins, [result])


@rule("bucketize.Tensor")
def bucketize(x: Layout, boundaries: Layout) -> Factors:
    return Factors([dims(x), None], [dims(x)], skip_empty=False)
