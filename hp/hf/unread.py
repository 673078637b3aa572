"""Tensors that are still on disk, for transformers' conversions to work on.

A conversion mostly stacks, joins, cuts and transposes. The result of those ops can fill a shard by asking its operands
for the right boxes, so nothing is ever whole, and a rank reads only what it keeps. Any other op reads its operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp import trees
from hp.compat import private
from hp.layout import boxes
from hp.layout.boxes import Box
from hp.runtime.shards import take

aten = torch.ops.aten
Fill = Callable[[Sequence[torch.Tensor], Sequence[Box]], None]  # gives each shard the box that it wants


class Unread(torch.Tensor):
    fill: Fill
    __torch_function__ = private.disabled_torch_function

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, fill: Fill) -> "Unread":
        x = private.make_wrapper(cls, shape, dtype=dtype, device="cpu")
        x.fill = fill
        return x

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _OPS and not kwargs and all(isinstance(x, Unread) for x in trees.tensors(args)):
            return _OPS[op](*args)
        args, kwargs = trees.map_tensors(_read, (args, kwargs or {}))
        return op(*args, **kwargs)


def fill_from(x: torch.Tensor, shards: Sequence[torch.Tensor], wanted: Sequence[Box]) -> None:
    """From a conversion's result, whether that was read or not."""
    if isinstance(x, Unread):
        return x.fill(shards, wanted)
    for shard, box in zip(shards, wanted):
        shard.copy_(take(x, box))


def _read(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, Unread):
        return x
    whole = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    x.fill([whole], [tuple(((0, size),) for size in x.shape)])
    return whole


def _replaced(items: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:dim], *new, *items[dim + 1 :])


def _cat(parts: list[Unread], dim: int = 0) -> Unread:
    form = torch.cat([torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts], dim)
    dim %= form.ndim

    def fill(shards: Sequence[torch.Tensor], wanted: Sequence[Box]) -> None:
        start = 0
        for part in parts:
            pieces, inner = [], []
            for shard, box in zip(shards, wanted):
                in_shard, in_part, length = boxes.meet(box[dim], ((start, start + part.shape[dim]),))
                if length:
                    pieces.append(shard.narrow(dim, in_shard[0][0], length))
                    inner.append(_replaced(box, dim, in_part))
            if pieces:
                part.fill(pieces, inner)
            start += part.shape[dim]

    return Unread(form.shape, form.dtype, fill)


def _stack(parts: list[Unread], dim: int = 0) -> Unread:
    dim %= parts[0].ndim + 1

    def with_the_dim(part: Unread) -> Unread:
        def fill(shards: Sequence[torch.Tensor], wanted: Sequence[Box]) -> None:
            part.fill([shard.squeeze(dim) for shard in shards], [_replaced(box, dim) for box in wanted])

        return Unread((*part.shape[:dim], 1, *part.shape[dim:]), part.dtype, fill)

    return _cat(list(map(with_the_dim, parts)), dim)


def _narrow(x: Unread, dim: int, start: int, length: int) -> Unread:
    def fill(shards: Sequence[torch.Tensor], wanted: Sequence[Box]) -> None:
        x.fill(shards, [_replaced(box, dim, tuple((a + start, b + start) for a, b in box[dim])) for box in wanted])

    return Unread(_replaced(x.shape, dim, length), x.dtype, fill)


def _split(x: Unread, sizes: Any, dim: int = 0) -> list[Unread]:
    forms = torch.empty(x.shape, device="meta").split(sizes, dim)
    lengths = [form.shape[dim] for form in forms]
    return [_narrow(x, dim % x.ndim, sum(lengths[:k]), length) for k, length in enumerate(lengths)]


def _transpose(x: Unread, first: int, second: int) -> Unread:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]

    def fill(shards: Sequence[torch.Tensor], wanted: Sequence[Box]) -> None:
        x.fill([shard.permute(order) for shard in shards], [tuple(box[d] for d in order) for box in wanted])

    return Unread([x.shape[d] for d in order], x.dtype, fill)


_OPS: dict[Any, Callable[..., Any]] = {
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.transpose.int: _transpose,
}
