"""Reading at indices. Along a split dim each rank looks up what it holds, which leaves a pending sum."""

from collections.abc import Sequence
from typing import Any

import torch

from hp.layout import Layout
from hp.ops.factors import ANY, Factors, Here, Kernel, Plan, Run, Steps, dims, wrap_dim
from hp.ops.locate import from_front, locate, only, with_spare
from hp.ops.solver import solve
from hp.ops.table import rule


def lookup_kernel(along: Sequence[int], trailing: int, wraps: bool = False) -> Kernel:
    """For an op whose k-th index tensor picks along dim `along[k]`. The result has `trailing` dims after theirs."""

    def kernel(here: Here, shard: torch.Tensor, *indices: Any) -> torch.Tensor:
        local, mine = list(indices), None
        for k, (d, index) in enumerate(zip(along, indices)):
            if index is None or not shard.ndim or shard.shape[d] == (dim := here.ins[0].dims[d]).size:
                continue
            if not here.outs[0].numel:
                return shard.new_empty(here.shape)
            local[k], held = locate(dim, here.coords, from_front(index, dim.size) if wraps else index)
            mine = held if mine is None else mine & held
            shard = shard if shard.shape[d] else with_spare(shard, d)
        found = here.call(shard, *local)
        return found if mine is None else only(mine, found, trailing)

    return kernel


def lookup(ins: Sequence[Any], result: Sequence[Any], kernel: Kernel) -> Factors:
    return Factors(ins, [result], passes=ANY, through=[0], kernel=kernel, skip_empty=False)


def table_dims(x: Layout) -> list[Any]:
    """Names for the dims of a tensor that is looked into. An empty one is whole, so that any index is refused."""
    return [name if size else None for name, size in zip(dims(x), x.shape)]


def cheapest(factors: Factors, operands: Sequence[Any], out: torch.Tensor) -> Plan | Steps:
    """The solver's plan, unless that moves a tensor to pick a little of it: then indices and result travel."""
    x, plan = operands[0], solve(factors, operands, [out])
    clash = any(index and set(index.split_axes) & set(x.split_axes) for index in operands[1:])
    if not clash or plan.in_layouts[0].dims == x.dims or out.numel() >= x.numel:
        return plan

    def steps(run: Run, table: torch.Tensor, *indices: Any) -> torch.Tensor:
        moved = [i if i is None else run.move(i, run.layout(i).reduced.without(x.split_axes)) for i in indices]
        return run.move(run.call(table, *moved), plan.out_layouts[0])

    return Steps(steps)


@rule("embedding")
def embedding(weight: Layout, indices: Layout) -> Factors:
    batch, names = dims(indices, "i"), table_dims(weight)
    return lookup([names, batch], [*batch, names[1]], lookup_kernel([0], 1))


@rule("embedding_dense_backward")
def embedding_backward(
    grad: Layout, indices: Layout, num_weights: int, padding_idx: int, scale_grad_by_freq: bool, *, like: Layout | None
) -> Factors | Steps:
    def by_frequency(run: Run, grad: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        ones = torch.ones_like(indices, dtype=torch.float32).unsqueeze(-1)
        counts = run.call(ones, indices, padding_idx=-1, scale_grad_by_freq=False)
        return run.call((grad / torch.embedding(counts, indices)).to(grad.dtype), indices, scale_grad_by_freq=False)

    def kernel(here: Here, grad: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        if (rows := here.shape[0]) == num_weights:
            return here.call(grad, indices)
        local, mine = locate(here.outs[0].dims[0], here.coords, indices)
        local = local.where(mine & (indices != padding_idx), rows)
        return here.call(grad, local, num_weights=rows + 1, padding_idx=rows)[:rows]

    if scale_grad_by_freq:
        return Steps(by_frequency)
    batch = dims(indices, "i")
    like = like and like.without(indices.split_axes)  # as in forward, the batch keeps an axis that both want
    return Factors([[*batch, "width"], batch], ["rows width"], passes="sum", through=[0], like=like, kernel=kernel)


@rule("index_select")
def index_select(x: Layout, dim: int, index: Layout, *, out: torch.Tensor) -> Plan | Steps:
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    d, names = wrap_dim(dim, x.ndim), table_dims(x)
    picks = "picks" if index.ndim and x.ndim else None
    result = [picks if i == d else name for i, name in enumerate(names)]
    factors = lookup([names, [picks] * index.ndim], result, lookup_kernel([d], x.ndim - d - 1))
    return cheapest(factors, [x, index], out)


def leading_part(x: torch.Tensor, shape: Sequence[int], but: int | None = None) -> torch.Tensor:
    """The corner of `x` that an index tensor of this shape reaches."""
    for d, size in enumerate(shape[: x.ndim]):
        x = x if d == but or size == x.shape[d] else x.narrow(d, 0, size)
    return x


def is_partial(x: Layout, index: Layout, but: int | None = None) -> bool:
    return any(d != but and a != b for d, (a, b) in enumerate(zip(x.shape, index.shape)))


@rule("gather")
def gather(x: Layout, dim: int, index: Layout, *, out: torch.Tensor) -> Plan | Steps:
    d, names = wrap_dim(dim, x.ndim), table_dims(x)
    if not index.numel:
        return Steps(lambda run, x, index: torch.empty_like(index, dtype=x.dtype))
    if is_partial(x, index, d):
        return Steps(lambda run, x, index: run.call(leading_part(x, index.shape, d), index))
    result = ["picks" if i == d else names[i] for i in range(index.ndim)]
    return cheapest(lookup([names, result], result, lookup_kernel([d], 0)), [x, index], out)


@rule("take")
def take(x: Layout, index: Layout) -> Steps:
    if index.dtype != torch.int64:
        raise RuntimeError(f"take(): Expected a long tensor for index, but got {index.dtype}")
    return Steps(lambda run, x, index: torch.ops.aten.index(x.reshape(-1), [index]))


@rule("searchsorted")
def searchsorted(sequence: Layout, values: Any, *, bound: dict[str, Any], operands: list[Any]) -> Factors:
    batch = dims(sequence)[:-1]
    result = [*batch, "values"] if batch else dims(values, "v")
    # Places in the parts of a sorted sequence add up. Not so with a sorter, nor with NaN, which misleads the search.
    along = [*batch, None if bound.get("sorter") or sequence.dtype.is_floating_point else "sorted"]
    ins = [along, result, along] if len(operands) == 3 else [along, along]
    return Factors(ins, [result])


@rule("bucketize.Tensor")
def bucketize(x: Layout, boundaries: Layout) -> Factors:
    return Factors([dims(x), None], [dims(x)], skip_empty=False)
