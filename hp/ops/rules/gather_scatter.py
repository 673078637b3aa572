"""Reading and writing at indices along one dim.

Where that dim is split, every rank sees the indices, and takes those that it holds. A read leaves a pending sum.
"""

import cmath
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Layout
from hp.ops.factors import Factors, Here, Kernel, Plan, Run, Steps, wrap_dim
from hp.ops.rules.helpers.forms import with_whole
from hp.ops.rules.helpers.locate import cheapest, from_front, locate, lookup, only, table_dims, with_spare, writing
from hp.ops.schema import schema_of
from hp.ops.table import rule


@rule("index_select")
def index_select(x: Layout, dim: int, index: Layout, *, out: torch.Tensor) -> Plan | Steps:
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    d, names = wrap_dim(dim, x.ndim), table_dims(x)
    picks = "picks" if index.ndim and x.ndim else None
    result = [picks if i == d else name for i, name in enumerate(names)]
    factors = lookup([names, [picks] * index.ndim], result, [d], x.ndim - d - 1)
    return cheapest(factors, [x, index], out)


def _leading_part(x: torch.Tensor, shape: Sequence[int], but: int | None = None) -> torch.Tensor:
    """The corner of `x` that an index tensor of this shape reaches."""
    for d, size in enumerate(shape[: x.ndim]):
        x = x if d == but or size == x.shape[d] else x.narrow(d, 0, size)
    return x


def _is_partial(x: Layout, index: Layout, but: int | None = None) -> bool:
    return any(d != but and a != b for d, (a, b) in enumerate(zip(x.shape, index.shape)))


@rule("gather")
def gather(x: Layout, dim: int, index: Layout, *, out: torch.Tensor) -> Plan | Steps:
    d, names = wrap_dim(dim, x.ndim), table_dims(x)
    if not index.numel:
        return Steps(lambda run, x, index: torch.empty_like(index, dtype=x.dtype))
    if _is_partial(x, index, d):
        return Steps(lambda run, x, index: run.call(_leading_part(x, index.shape, d), index))
    result = ["picks" if i == d else names[i] for i in range(index.ndim)]
    return cheapest(lookup([names, result], result, [d], 0), [x, index], out)


@rule("take")
def take(x: Layout, index: Layout) -> Steps:
    if index.dtype != torch.int64:
        raise RuntimeError(f"take(): Expected a long tensor for index, but got {index.dtype}")
    return Steps(lambda run, x, index: torch.ops.aten.index(x.reshape(-1), [index]))


def _kernel(op: Op, d: int, adds: bool = False, wraps: bool = False) -> Kernel:
    """Writes along `d` that are for other ranks add nothing, or else go to a spare index."""

    def kernel(here: Here, shard: torch.Tensor, index: torch.Tensor, *source: torch.Tensor) -> torch.Tensor:
        index = from_front(index, here.ins[0].shape[d]) if wraps and shard.ndim else index
        if not shard.ndim or (length := shard.shape[d]) == (dim := here.ins[0].dims[d]).size:
            return here.call(shard, index, *source)
        if adds and length:
            local, mine = locate(dim, here.coords, index)
            trailing = shard.ndim - d - 1 if index.ndim < shard.ndim else 0
            return here.call(shard, local, only(mine, source[0], trailing))
        done = here.call(with_spare(shard, d), locate(dim, here.coords, index, length)[0], *source)
        return (shard if schema_of(op).written else torch.empty_like(shard)).copy_(done.narrow(d, 0, length))

    return kernel


@rule("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def scatter(x: Layout, dim: int, index: Layout, *, op: Op, operands: list[Any], bound: dict[str, Any]) -> Any:
    schema, src = schema_of(op), bound.get("src")

    def on_corner(run: Run, x: torch.Tensor, index: torch.Tensor, *src: torch.Tensor) -> torch.Tensor:
        target = x if schema.written else x.clone()
        if index.numel():
            corner = _leading_part(target, index.shape, d)
            corner.copy_(run.call(corner, index, *(_leading_part(s, index.shape) for s in src)))
        return target

    def on_rows(run: Run, target: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        moved = [run.move(t, rows.replace(dtype=t.dtype)) for t in (target, *others)]
        if schema.written:
            return target.copy_(run.call(moved[0].clone(), *moved[1:]))
        return run.move(run.call(*moved), x.reduced)

    d, names = wrap_dim(dim, x.ndim), table_dims(x)
    if not index.numel or _is_partial(x, index, d) or (src and _is_partial(src, index)):
        return Steps(on_corner)
    way = "sum" if schema.name in ("scatter_add", "scatter_add_") else bound.get("reduce", "set")
    how = {"set": "set", "add": "add", "sum": "add"}.get(way) if src and bound.get("include_self", True) else None
    # Indices as large as the target, as in a sort's backward: rather than gather them, let another dim take the axes.
    if x.ndim and index.shape == x.shape and set(x.dims[d].axes) & set(index.dims[d].axes):
        if set((rows := with_whole(x, d)).split_axes) == set(x.split_axes):
            return Steps(on_rows)
    picks = ["picks" if i == d else names[i] for i in range(index.ndim)]
    ins = [names, *(picks if other.ndim == index.ndim else None for other in operands[1:])]
    return writing(op, operands, ins, _kernel(op, d, how == "add"), how)


@rule("index_add index_add_ index_copy index_copy_ index_reduce index_reduce_")
def index_add(x: Layout, dim: int, index: Layout, source: Layout, alpha: Any = 1, *, op: Op) -> Factors | Plan:
    d, names, name = wrap_dim(dim, x.ndim), table_dims(x), schema_of(op).name.removesuffix("_")
    operands = [x, index, source]
    if index.ndim > 1 or source.shape != (*x.shape[:d], index.numel, *x.shape[d + 1 :]) or not x.ndim:
        # Either scalars, or a call that the kernel will refuse.
        return writing(op, operands, [names if x.ndim == 1 else [None] * x.ndim, None, None], _kernel(op, d), None)
    how = {"index_add": "add", "index_copy": "set"}.get(name) if cmath.isfinite(alpha) else None
    picks = "picks" if index.ndim else None
    ins = [names, [picks] * index.ndim, [*names[:d], picks, *names[d + 1 :]]]
    return writing(op, operands, ins, _kernel(op, d, how == "add"), how)


@rule("index_fill index_fill_")
def index_fill(x: Layout, dim: int, *, op: Op, operands: list[Any]) -> Factors | Plan:
    ins = [table_dims(x), *[None] * (len(operands) - 1)]
    return writing(op, operands, ins, _kernel(op, wrap_dim(dim, x.ndim), wraps=True), None)


@rule("embedding_renorm embedding_renorm_")
def embedding_renorm(weight: Layout, indices: Layout, *, op: Op) -> Factors | Plan:
    ins = [[*table_dims(weight)[:1], *[None] * (weight.ndim - 1)], None]
    return writing(op, [weight, indices], ins, _kernel(op, 0, wraps=True), None)


@rule("put")
def put(x: Layout, index: Layout, source: Layout, accumulate: bool) -> Steps:
    if index.dtype != torch.int64 or source.dtype != x.dtype:
        raise RuntimeError(
            f"put_(): expected a long index and a {x.dtype} source, not {index.dtype} and {source.dtype}"
        )
    if index.numel != source.numel:
        raise IndexError(f"put_(): expected as many indices as values, but got {index.numel} and {source.numel}")

    def steps(run: Run, x: torch.Tensor, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return x.reshape(-1).index_put([index], source.reshape(index.shape), accumulate).view(x.shape)

    return Steps(steps)
