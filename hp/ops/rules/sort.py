"""Sorting, the k largest, and order statistics."""

import math
from typing import Any

import torch

from hp._torch import Op
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps, dims, wrap_dim
from hp.ops.locate import positions
from hp.ops.rules.reduce import reduced_dims, reduction
from hp.ops.schema import schema_of
from hp.ops.solver import solve
from hp.ops.table import rule


def _along_whole(x: Layout, dim: int) -> Factors:
    names = dims(x)
    return Factors([names], [names, names], whole=[names[dim]])


def with_whole(x: Layout, d: int) -> Layout:
    """Dim `d` whole, each of its axes given to the dim with the most left to split. With none, it is gathered."""
    new = x.reduced.with_dim(d, Dim.whole(x.shape[d]))
    for axis in x.dims[d].axes:
        room = {e: dim.longest for e, dim in enumerate(new.dims) if e != d and dim.longest > 1}
        if room:
            e = max(room, key=room.__getitem__)
            new = new.with_dim(e, new.dims[e].subdivided(x.mesh, [axis]))
    return new


@rule("sort")
def sort(x: Layout, *, dim: int) -> Factors | Steps:
    d = wrap_dim(dim, x.ndim)
    if not x.ndim or not x.dims[d].axes:
        return _along_whole(x, d)
    rows = with_whole(x, d)

    def steps(run: Run, data: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(run.move(y, x.reduced.replace(dtype=y.dtype)) for y in run.call(run.move(data, rows)))

    return Steps(steps)


@rule("median.dim nanmedian.dim mode kthvalue")
def order_statistic(x: Layout, *, dim: int, keepdim: bool, out: Any) -> Factors | Steps:
    factors = reduction(x, reduced_dims(x, dim), keepdim, 2, whole=dims(x)[dim])
    if not x.ndim or (rows := with_whole(x, wrap_dim(dim, x.ndim))) is x.reduced.without(x.dims[dim].axes):
        return factors
    outs = solve(factors, [x], out).out_layouts
    return Steps(lambda run, data: tuple(map(run.move, run.call(run.move(data, rows)), outs)))


def _ordered_bits(x: torch.Tensor) -> torch.Tensor:
    """Integers whose low bytes, read as one unsigned number, are in the order of the values."""
    sign = -1 << 8 * x.element_size() - 1
    if not x.is_floating_point():
        return x.long() ^ (sign if x.is_signed() else 0)
    bits = x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]).long()
    return torch.where(bits < 0, ~bits, bits ^ sign)


@rule("median.default nanmedian.default")
def median(x: Layout, *, op: Op) -> Factors | Steps:
    """The median is found a byte at a time, from counts of the values that agree with it so far."""
    name = schema_of(op).name
    if not (x.numel and x.split_axes):
        return reduction(x, list(range(x.ndim)), False, whole=dims(x))
    if x.dtype == torch.bool or x.dtype.is_complex:
        raise NotImplementedError(f'"{name}" not implemented for {x.dtype}')
    histogram = Layout.of(x.mesh, [Dim.whole(256)], torch.int64, dict.fromkeys(x.split_axes, "sum"))

    def count(here: Here, byte: torch.Tensor, running: torch.Tensor) -> torch.Tensor:
        return byte.new_zeros(256).index_add_(0, byte.flatten(), running.flatten().long())

    def steps(run: Run, data: torch.Tensor) -> torch.Tensor:
        data = run.move(data, x.reduced)
        bits, running, place = _ordered_bits(data), ~data.isnan(), None
        for shift in reversed(range(0, 8 * x.dtype.itemsize, 8)):
            byte = (bits >> shift) & 255
            counts = run.move(run.local(count, histogram, byte, running), histogram.reduced)
            if place is None:
                place = (counts.sum() - 1) // 2
                nans_count = (place < 0) | (name == "median")
            below = counts.cumsum(0) <= place
            place, running = place - (counts * below).sum(), running & (byte == below.sum())
        lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        return data.where(running | (data.isnan() & nans_count), lowest).amax()

    return Steps(steps)


def _best(shard: torch.Tensor, k: int, d: int, largest: bool) -> torch.Tensor:
    """The indices of the k best. Of those that tie for the last place, the first get in."""
    values, indices = shard.topk(k, d, largest)
    if not k:
        return indices
    last, size = values.narrow(d, k - 1, 1), shard.shape[d]
    tied = (shard == last) | (shard.isnan() & last.isnan())
    places = torch.arange(size, device=shard.device).view(-1, *[1] * (shard.ndim - d - 1))
    first = places.where(tied, size).topk(k, d, largest=False).values
    open_slot = tied.gather(d, indices)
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
        return _along_whole(x, d)
    counts = [min(k, split.length(coords)) for coords in x.mesh.coords(split.axes)]

    def pair(dim: Dim) -> list[Layout]:
        return [x.reduced.with_dim(d, dim).replace(dtype=dtype) for dtype in (x.dtype, torch.long)]

    def offer(here: Here, shard: torch.Tensor) -> Any:
        chosen = _best(shard, here.shape[d], d, largest)
        return shard.gather(d, chosen), positions(split, here.coords, shard.device)[chosen]

    def choose(here: Here, values: torch.Tensor, indices: torch.Tensor) -> Any:
        indices, order = indices.sort(d)
        values, order = values.gather(d, order).sort(dim=d, descending=largest, stable=True)
        return values.narrow(d, 0, k).clone(), indices.gather(d, order.narrow(d, 0, k))

    def steps(run: Run, data: torch.Tensor) -> Any:
        offers = run.local(offer, pair(Dim.ragged(x.mesh, counts, split.axes)), run.move(data, x.reduced))
        return run.local(choose, pair(Dim.whole(k)), *map(run.move, offers, pair(Dim.whole(sum(counts)))))

    return Steps(steps)
