"""Advanced indexing with integer tensors and masks, and the other ops that pick by a mask or by counts.

Where a size depends on data, only counts travel, and the result is ragged.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Kernel, Plan, Run, Steps, dims
from hp.ops.rules.helpers.forms import in_one_piece
from hp.ops.rules.helpers.locate import cheapest, from_front, locate, lookup, only, table_dims, writing
from hp.ops.schema import schema_of
from hp.ops.table import decompose, rule

aten = torch.ops.aten

decompose("_unsafe_masked_index _unsafe_masked_index_put_accumulate")


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _checked(x: Layout, indices: Sequence[Any]) -> list[int]:
    """The dims at which the index tensors start. Refuses what torch refuses."""
    widths = [index.ndim if _is_mask(index) else 1 for index in indices]
    if (count := max(sum(widths), len(indices))) > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim} (got {count})")
    starts = {sum(widths[:k]): index for k, index in enumerate(indices) if index}
    for d, index in starts.items():
        if not _is_mask(index) and index.dtype not in (torch.int64, torch.int32):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if _is_mask(index) and index.shape != x.shape[d : d + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {d}"
            )
    return list(starts)


def _as_integers(indices: Sequence[Any]) -> list[Any]:
    return [column for index in indices for column in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


class _Picks(NamedTuple):
    """Where the indices' broadcast dims go: in place of the indexed dims if those are adjacent, and else first."""

    indexed: Sequence[int]
    shape: tuple[int, ...]

    @staticmethod
    def of(indices: Sequence[Any]) -> "_Picks":
        shapes = {d: index.shape for d, index in enumerate(indices) if index}
        try:
            return _Picks(list(shapes), tuple(torch.broadcast_shapes(*shapes.values())))
        except RuntimeError:
            listed = ", ".join(str(list(shape)) for shape in shapes.values())
            raise IndexError(
                f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}"
            ) from None

    @property
    def start(self) -> int:
        return self.indexed[0] if self.indexed[-1] - self.indexed[0] < len(self.indexed) else 0

    def among(self, own: Sequence[Any], picks: Sequence[Any]) -> list[Any]:
        """The sizes or names of the result, from those of the indexed tensor and those of the indices."""
        rest = [item for d, item in enumerate(own) if d not in self.indexed]
        return [*rest[: self.start], *picks, *rest[self.start :]]

    def names(self, own: Sequence[Any]) -> list[Any]:
        return self.among(own, [f"i{d}" for d in range(-len(self.shape), 0)])

    def trailing(self, ndim: int) -> int:
        return ndim - len(self.indexed) - self.start


def _counted(run: Run, counts: torch.Tensor, along: Dim) -> tuple[torch.Tensor, Dim]:
    """A vector of counts, or a mask, split as `along`; and the dim that has each index as often as it says."""
    layout = run.layout(counts).reduced
    mesh, spans = layout.mesh, along[0].spans
    split = run.move(counts, layout.with_dim(0, along))
    if layout.split_axes:
        each = Layout.of(mesh, [Dim.chunked(mesh, len(spans), along.axes)], torch.int64)
        sums = run.local(lambda here, shard: shard.sum(0, True), each, split)
    else:
        all_sums = lambda here, whole: torch.stack([whole[start:stop].sum() for start, stop in spans])
        sums = run.local(all_sums, Layout.replicated(mesh, [len(spans)], torch.int64), run.move(counts, layout))
    return split, Dim.ragged(mesh, run.read(sums), along.axes)


def _places(mask: torch.Tensor, count: int) -> torch.Tensor:
    return torch.nonzero_static(mask, size=count).squeeze(1)


def _aligned(run: Run, x: torch.Tensor, mask: torch.Tensor, d: int) -> tuple[torch.Tensor, torch.Tensor, Layout]:
    """`x` with the dims from `d` that `mask` covers made one, the mask split alike, and the layout of `x[mask]`."""
    x, mask = x.flatten(d, d + mask.ndim - 1), mask.bool().reshape(-1)
    layout = run.layout(x)
    along = in_one_piece(layout.dims[d] if layout.dims[d].axes else run.layout(mask).dims[0].without(layout.axes))
    mask, picked = _counted(run, mask, along)
    return run.move(x, layout.with_dim(d, along)), mask, layout.with_dim(d, picked)


def _select_masked(run: Run, x: torch.Tensor, mask: torch.Tensor, d: int = 0) -> torch.Tensor:
    x, mask, layout = _aligned(run, x, mask, d)
    return run.local(lambda here, x, mask: x.index_select(d, _places(mask, here.shape[d])), layout, x, mask)


def _put_masked(run: Run, x: torch.Tensor, mask: torch.Tensor, d: int, values: Any, accumulate: bool) -> torch.Tensor:
    """`x` with `values(shape)` at the mask, where `shape` is that of `x[mask]`."""
    if accumulate and any(kind != "sum" for _, kind in run.layout(x).pending):
        x = run.move(x, run.layout(x).reduced)
    flat, mask, layout = _aligned(run, x, mask, d)

    def kernel(here: Here, x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.index_put(x, [*[None] * d, _places(mask, value.shape[d])], value, accumulate)

    return run.local(kernel, run.layout(flat), flat, mask, run.move(values(layout.shape), layout)).view(x.shape)


@rule("index.Tensor _unsafe_index.Tensor")
def index(x: Layout, indices: Sequence[Any], *, out: Any) -> Plan | Steps | None:
    starts = _checked(x, indices)
    if not starts:
        return None
    if any(map(_is_mask, indices)):
        if len(starts) == 1:
            return Steps(lambda run, x, *key: _select_masked(run, x, key[starts[0]], starts[0]))
        return Steps(lambda run, x, *key: aten.index(x, _as_integers(key)))
    picks, names = _Picks.of(indices), table_dims(x)
    ins = [names, *(dims(i, "i") for i in indices)]
    factors = lookup(ins, picks.names(names), range(len(indices)), picks.trailing(x.ndim), wraps=True)
    return cheapest(factors, [x, *indices], out)


def _check_value(value: Layout, shape: Sequence[int]) -> None:
    if value.ndim > len(shape) or any(n not in (1, size) for n, size in zip(value.shape[::-1], shape[::-1])):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(value.shape)} cannot be broadcast to indexing result of "
            f"shape {list(shape)}"
        )


def _put_kernel(picks: _Picks, in_place: bool, accumulate: bool) -> Kernel:
    def kernel(here: Here, shard: torch.Tensor, *rest: Any) -> torch.Tensor:
        *indices, value = rest
        target, mine = shard if in_place else shard.clone(), None
        if 0 in picks.shape:
            return target
        for d in picks.indexed:
            indices[d] = from_front(indices[d], (dim := here.ins[0].dims[d]).size)
            if shard.shape[d] < dim.size:
                indices[d], held = locate(dim, here.coords, indices[d])
                mine = held if mine is None else mine & held
        shape = torch.broadcast_shapes(*(indices[d].shape for d in picks.indexed))
        if not shard.numel() or 0 in shape:
            return target
        if mine is None:
            return aten.index_put_(target, indices, value, accumulate)
        value, trailing = value.to(shard.device), picks.trailing(shard.ndim)
        if accumulate:
            return aten.index_put_(target, indices, only(mine, value, trailing), True)
        # No shape may depend on which writes are this rank's. So the others repeat its last one, or, where it has
        # none, write back what is there.
        mine = mine.to(shard.device).expand(shape).reshape(-1)
        order = torch.arange(len(mine), device=mine.device)
        order = order.where(mine, (order * mine).amax())
        indices = [i if i is None else i.to(shard.device).expand(shape).reshape(-1)[order] for i in indices]
        old = aten.index(target, indices)
        new = value.expand(picks.among(shard.shape, shape)).reshape(old.shape).index_select(picks.start, order)
        return aten.index_put_(target, indices, new.where(mine.any(), old))

    return kernel


def _put_alike(op: Op, operands: Sequence[Any], d: int, accumulate: bool) -> Factors | Plan:
    """The same value wherever one mask is set, which needs no count."""
    x, mask, value = operands[0], operands[d + 1], operands[-1]
    picks, names = _Picks(range(d, d + mask.ndim), (1,)), table_dims(x)
    _check_value(value, picks.among(x.shape, [1]))

    def kernel(here: Here, shard: torch.Tensor, *rest: Any) -> torch.Tensor:
        new, where = rest[-1].to(shard.device), rest[d].to(shard.device, torch.bool)
        new = new[(None,) * (x.ndim - mask.ndim + 1 - new.ndim)][(slice(None),) * d + (None,) * (mask.ndim - 1)]
        new = torch.where(where[(..., *[None] * picks.trailing(x.ndim))], shard + new if accumulate else new, shard)
        return (shard if schema_of(op).written else torch.empty_like(shard)).copy_(new)

    result = picks.among(names, [None])
    ins = [names, *(i and names[d : d + mask.ndim] for i in operands[1:-1]), result[len(result) - value.ndim :]]
    return writing(op, operands, ins, kernel, "add" if accumulate else "set")


@rule("index_put index_put_ _index_put_impl _index_put_impl_ _unsafe_index_put")
def index_put(
    x: Layout, indices: Sequence[Any], values: Layout, accumulate: bool, *, op: Op, operands: list[Any]
) -> Factors | Plan | Steps | None:
    starts, in_place = _checked(x, indices), bool(schema_of(op).written)
    if not starts:
        return None
    d = starts[0]
    mask = indices[d] if len(starts) == 1 and _is_mask(indices[d]) else None
    if mask and values.numel == 1 and not accumulate and (values.ndim or values.dtype != x.dtype):
        # torch makes this a masked_fill_, which takes any shape and dtype.
        return Steps(lambda run, *all: run.call(*all[:-1], all[-1].reshape(()).to(x.dtype)))
    if values.dtype != x.dtype:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the destination and "
            f"{values.dtype} for the source."
        )
    if mask and (1, *values.shape)[max(values.ndim - (x.ndim - d - mask.ndim), 0)] == 1:
        return _put_alike(op, operands, d, accumulate)

    def by_counts(run: Run, target: torch.Tensor, *rest: Any) -> torch.Tensor:
        def expanded(shape: Sequence[int]) -> torch.Tensor:
            _check_value(values, shape)
            return rest[-1].expand(shape)

        new = _put_masked(run, target, rest[d], d, expanded, accumulate)
        return target.copy_(new) if in_place else new

    if mask and (mask.split_axes or values.split_axes):
        return Steps(by_counts)
    if any(map(_is_mask, indices)):
        if not any(layout and layout.split_axes for layout in operands):
            return None  # torch's own kernel, which jit can trace
        return Steps(lambda run, x, *rest: run.call(x, indices=_as_integers(rest[:-1]), values=rest[-1]))
    picks, names = _Picks.of(indices), table_dims(x)
    _check_value(values, picks.among(x.shape, picks.shape))
    result = picks.names(names)
    ins = [names, *(dims(i, "i") for i in indices), result[len(result) - values.ndim :]]
    return writing(op, operands, ins, _put_kernel(picks, in_place, accumulate), "add" if accumulate else "set")


def _unravelled(flat: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    columns = [flat // max(math.prod(shape[d + 1 :]), 1) % max(size, 1) for d, size in enumerate(shape)]
    return torch.stack(columns, 1) if columns else flat[:, None][:, :0]


@rule("nonzero")
def nonzero(x: Layout) -> Steps:
    def kernel(here: Here, mask: torch.Tensor) -> torch.Tensor:
        start, _ = here.ins[0].dims[0][0].span(here.coords)
        return _unravelled(_places(mask, here.shape[0]) + start, x.shape)

    def steps(run: Run, tensor: torch.Tensor) -> torch.Tensor:
        mask = tensor.bool().reshape(-1)
        mask, found = _counted(run, mask, in_one_piece(run.layout(mask).dims[0]))
        return run.local(kernel, Layout.of(x.mesh, [found, Dim.whole(x.ndim)], torch.int64), mask)

    return Steps(steps)


@rule("nonzero_static")
def nonzero_static(x: Layout, size: int, fill_value: int) -> Steps:
    def steps(run: Run, tensor: torch.Tensor) -> torch.Tensor:
        so_far = tensor.bool().reshape(-1).cumsum(0)
        flat = torch.searchsorted(so_far, torch.arange(1, size + 1, device=tensor.device))
        return _unravelled(flat, x.shape).masked_fill((flat == x.numel).unsqueeze(1), fill_value)

    return Steps(steps)


def _check_mask(name: str, mask: Layout) -> None:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}: expected BoolTensor for mask, but got {mask.dtype}")


@rule("masked_select")
def masked_select(x: Layout, mask: Layout) -> Steps:
    _check_mask("masked_select", mask)
    return Steps(lambda run, x, mask: _select_masked(run, *(t.reshape(-1) for t in torch.broadcast_tensors(x, mask))))


def _turns(mask: torch.Tensor, otherwise: int) -> torch.Tensor:
    """For each element that is set, how many are set before it."""
    return (mask.reshape(-1).cumsum(0) - 1).view(mask.shape).where(mask, otherwise)


@rule("masked_scatter")
def masked_scatter(x: Layout, mask: Layout, source: Layout) -> Steps:
    """A split source goes to where it is needed, which takes reading counts. A whole one needs none, so jit can."""
    _check_mask("masked_scatter", mask)

    def steps(run: Run, x: torch.Tensor, mask: torch.Tensor, supply: torch.Tensor) -> torch.Tensor:
        x, mask = torch.broadcast_tensors(x, mask)
        supply = supply.reshape(-1)
        if source.split_axes or not source.numel:
            first = lambda shape: supply.narrow(0, 0, shape[0])  # raises if there are too few
            return _put_masked(run, x.reshape(-1), mask.reshape(-1), 0, first, False).view(x.shape)
        return supply.gather(0, _turns(mask, 0).view(-1)).view(x.shape).where(mask, x)

    return Steps(steps)


@rule("masked_scatter_backward")
def masked_scatter_backward(grad: Layout, mask: Layout, sizes: Sequence[int], *, like: Layout | None) -> Steps:
    count = math.prod(sizes)

    def steps(run: Run, grad: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if like is None:
            grad, mask = torch.broadcast_tensors(grad, mask)
            zeros = torch.zeros(count + 1, dtype=grad.dtype, device=grad.device)
            return zeros.index_put([_turns(mask, count)], grad, True)[:count].view(sizes)
        layout = Layout.of(like.mesh, [Dim.flatten(like.dims)], grad.dtype)
        zeros = run.local(lambda here, scalar: scalar.new_zeros(here.shape), layout, grad.new_empty(()))
        used = grad.masked_select(mask)
        zeros[: len(used)].copy_(used)
        return zeros.view(sizes)

    return Steps(steps)


@rule("repeat_interleave.Tensor")
def repeat_interleave(repeats: Layout, output_size: int | None) -> Factors | Steps:
    if repeats.ndim != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if output_size is not None:  # given so that nothing is read, and without reading no rank knows its share
        return Factors("_ -> _")

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        start, _ = here.ins[0].dims[0][0].span(here.coords)
        return here.call(shard, output_size=here.shape[0]) + start

    def steps(run: Run, counts: torch.Tensor) -> torch.Tensor:
        along = in_one_piece(repeats.dims[0])
        counts = run.move(counts, repeats.reduced.with_dim(0, along))
        _, repeated = _counted(run, counts.clamp(min=0), along)  # the kernel refuses a negative one
        return run.local(kernel, Layout.of(repeats.mesh, [repeated], repeats.dtype), counts)

    return Steps(steps)
