"""Advanced indexing: `x[indices]` and `x[indices] = value`, with integer tensors and masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Kernel, Plan, Run, Steps, dims
from hp.ops.locate import from_front, locate, only
from hp.ops.rules.lookup import cheapest, lookup, lookup_kernel, table_dims
from hp.ops.rules.masked import put_masked, select_masked
from hp.ops.rules.scatter import writing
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


@rule("index.Tensor _unsafe_index.Tensor")
def index(x: Layout, indices: Sequence[Any], *, out: Any) -> Plan | Steps | None:
    starts = _checked(x, indices)
    if not starts:
        return None
    if any(map(_is_mask, indices)):
        if len(starts) == 1:
            return Steps(lambda run, x, *key: select_masked(run, x, key[starts[0]], starts[0]))
        return Steps(lambda run, x, *key: aten.index(x, _as_integers(key)))
    picks, names = _Picks.of(indices), table_dims(x)
    kernel = lookup_kernel(range(len(indices)), picks.trailing(x.ndim), wraps=True)
    factors = lookup([names, *(dims(i, "i") for i in indices)], picks.names(names), kernel)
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

        new = put_masked(run, target, rest[d], d, expanded, accumulate)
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
