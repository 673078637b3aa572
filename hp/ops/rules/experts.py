"""The ops that `hp/models/experts.py` is made of, with their rules.

They work on *blocks*: tensors whose first two dims count ranks, so that each rank holds one entry of those. The second
counts the ranks among which the experts are dealt out, and the first the groups of such ranks. The kernels are for one
rank's entry. A rank's rows are sorted by expert, `ends` says where each expert's rows end, and the rest are zero.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Plan
from hp.ops.rules.helpers.forms import blank
from hp.ops.rules.helpers.grouped import grouped_product
from hp.ops.solver import solve
from hp.ops.table import rule

Tensor = torch.Tensor
aten = torch.ops.aten
_STRIP = 1 << 15  # elements
_LIBRARY = torch.library.Library("hp", "FRAGMENT")


def _op(signature: str, shapes: Callable[..., Any], tags: Any = (), returns: str = "Tensor") -> Callable[..., Any]:
    """`shapes` gives the result's shape, or a list of those."""

    def fake(*args: Any) -> Any:
        found = shapes(*args)
        return tuple(map(args[0].new_empty, found)) if isinstance(found, list) else args[0].new_empty(found)

    def define(kernel: Callable[..., Any]) -> Any:
        _LIBRARY.define(f"{(name := kernel.__name__)}({signature}) -> {returns}", tags=tags)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"hp::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.hp, name).default

    return define


@_op("Tensor x, Tensor index", lambda x, index: (*index.shape, x.shape[3]))
def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """An index just past the last row gives zeros."""
    rows = torch.cat([x[0, 0], x.new_zeros(1, x.shape[3])])
    return rows.index_select(0, index[0, 0])[None, None]


@_op("Tensor x, Tensor index, int ranks, int rows", lambda x, index, ranks, rows: (len(x), ranks, rows, x.shape[3]))
def add_rows(x: Tensor, index: Tensor, ranks: int, rows: int) -> Tensor:
    """The transpose of `take_rows`. With one for `ranks`, it also sums over them."""
    terms = x[0, 0].to(torch.promote_types(x.dtype, torch.float32))
    total = terms.new_zeros(rows + 1, x.shape[3]).index_add_(0, index[0, 0], terms)
    return total[None, None, :rows].to(x.dtype, copy=True)


@rule(take_rows)
def _take(x: Layout, index: Layout) -> Factors:
    return Factors("g r _ h, g r c -> g r c h")


@rule(add_rows)
def _add(x: Layout, index: Layout, ranks: int, rows: int) -> Factors:
    result = "g r _ h" if ranks == x.shape[1] else "g _ _ h"
    kernel = lambda here, *shards: here.call(*shards, ranks=1)
    return Factors(["g r _ h", "g r _"], [result], passes="sum", through=[0], kernel=kernel)


# The rest read `ends` on the host.
_READS = [torch.Tag.cudagraph_unsafe]


@_op("Tensor x, Tensor weights, Tensor ends", lambda x, weights, ends: (*x.shape[:3], weights.shape[2]), _READS)
def times_experts(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each row times its expert's matrix."""
    out, start = x.new_empty(*x.shape[:3], weights.shape[2]), 0
    for weight, end in zip(weights, ends[0, 0].tolist()):
        torch.mm(x[0, 0, start:end], weight, out=out[0, 0, start:end])
        start = end
    out[0, 0, start:].zero_()
    return out


@_op("Tensor a, Tensor b, Tensor ends, int[] cuts", lambda a, b, ends, cuts: (cuts[-1], a.shape[3], b.shape[3]), _READS)
def sum_by_expert(a: Tensor, b: Tensor, ends: Tensor, cuts: list[int]) -> Tensor:
    """For each expert, its rows of `a`, transposed, times its rows of `b`. `cuts` has where each rank's experts end."""
    out, start = a.new_empty(cuts[-1], a.shape[3], b.shape[3]), 0
    for total, end in zip(out, ends[0, 0].tolist()):
        torch.mm(a[0, 0, start:end].mT, b[0, 0, start:end], out=total)
        start = end
    return out


def _has_one_kernel(shard: Tensor) -> bool:
    return shard.is_cuda and shard.dtype == torch.bfloat16


@rule(times_experts)
def _times(x: Layout, weights: Layout, ends: Layout, *, out: Tensor) -> Plan:
    """The weights have the axes that count the ranks, so they are solved for without those."""
    ranks, experts = ends.dims[1], weights.dims[0]
    rest = weights.with_dim(0, Dim.whole(experts.size)).without(ranks.axes)
    plan = solve(Factors("g r _ k, _ k n, g r _ -> g r _ n"), [x, rest, ends], [out])

    def kernel(here: Here, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if not weights.numel() or not x.numel():
            return x.new_zeros(*x.shape[:3], weights.shape[2])
        if not _has_one_kernel(weights):
            return here.call(x, weights, ends)
        offs = ends[0, 0, : len(weights)].int()
        product = grouped_product(aten._grouped_mm.default, x[0, 0], weights, offs)
        return product.where(torch.arange(len(product), device=x.device)[:, None] < offs[-1], 0)[None, None]

    rows, matrices, _ = plan.in_layouts
    return Plan((rows, matrices.with_dim(0, experts), ends), plan.out_layouts, kernel)


@rule(sum_by_expert)
def _sum(a: Layout, b: Layout, ends: Layout, cuts: list[int], *, out: Tensor) -> Plan:
    ranks, mesh = ends.dims[1], ends.mesh
    form = blank((ranks.size, *out.shape[1:]), out.dtype)
    plan = solve(Factors("g r _ k, g r _ n, g r _ -> r k n"), [a, b, ends], [form])
    sizes = [end - start for start, end in zip([0, *cuts], cuts)]
    experts = Dim.ragged(mesh, sizes, ranks.axes) if ranks.axes else Dim.whole(cuts[-1])

    def kernel(here: Here, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        count = experts.length(here.coords)
        if not (count and a.numel() and b.numel()):
            return a.new_zeros(count, a.shape[3], b.shape[3])
        if not _has_one_kernel(a):
            return here.call(a, b, ends, cuts=[count])
        offs = ends[0, 0, :count].int()
        return grouped_product(aten._grouped_mm.default, a[0, 0].mT, b[0, 0], offs).contiguous()

    return Plan(plan.in_layouts, (plan.out_layouts[0].with_dim(0, experts),), kernel)


def _strips(ends: Tensor, *blocks: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The rows in use, a few at a time, so that they stay in the processor's cache from one op to the next."""
    used, step = int(ends[0, 0, -1]), max(1, _STRIP // max(blocks[0].shape[-1], 1))
    return zip(*(block[0, 0, :used].split(step) for block in blocks))


def _for_results(ends: Tensor, *blocks: Tensor) -> list[Tensor]:
    """New blocks like these, with zeros in the rows that are not in use."""
    made = [block.new_empty(block.shape) for block in blocks]
    for block in made:
        block[0, 0, int(ends[0, 0, -1]) :].zero_()
    return made


@_op("Tensor hidden, Tensor shares, Tensor ends", lambda hidden, *_: (*hidden.shape[:3], hidden.shape[4]), _READS)
def swiglu_rows(hidden: Tensor, shares: Tensor, ends: Tensor) -> Tensor:
    """`silu(gate) * linear * shares`, on only the rows in use. `hidden` has those two along its fourth dim."""
    (out,) = _for_results(ends, hidden[..., 0, :])
    for gate, linear, share, result in _strips(ends, *hidden.unbind(3), shares, out):
        aten.silu.out(gate, out=result).mul_(linear).mul_(share)
    return out


@_op(
    "Tensor grad, Tensor hidden, Tensor shares, Tensor ends",
    lambda grad, hidden, shares, ends: [hidden.shape, shares.shape],
    _READS,
    "(Tensor, Tensor)",
)
def swiglu_rows_backward(grad: Tensor, hidden: Tensor, shares: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    of_hidden, of_shares = _for_results(ends, hidden, shares)
    strips = _strips(ends, grad, *hidden.unbind(3), shares, *of_hidden.unbind(3), of_shares)
    for of_result, gate, linear, share, of_gate, of_linear, of_share in strips:
        aten.silu.out(gate, out=of_linear).mul_(of_result)
        torch.sum(torch.mul(of_linear, linear, out=of_gate), 1, keepdim=True, out=of_share)
        of_linear.mul_(share)
        aten.silu_backward.grad_input(torch.mul(of_result, share, out=of_gate).mul_(linear), gate, grad_input=of_gate)
    return of_hidden, of_shares


@rule(swiglu_rows)
def _swiglu(*_: Layout) -> Factors:
    return Factors("g r _ _ f, g r _ _, g r _ -> g r _ f")


@rule(swiglu_rows_backward)
def _swiglu_backward(*_: Layout) -> Factors:
    return Factors("g r _ f, g r _ _ f, g r _ _, g r _ -> g r _ _ f, g r _ _", skip_empty=False)
