"""The ops that `hp/models/experts.py` is made of, with their rules.

They work on *blocks*: tensors whose first two dims count ranks, so that each rank holds one entry of those. The second
counts the ranks among which the experts are dealt out, and the first the groups of such ranks. The kernels are for one
rank's entry. A rank's rows are sorted by expert, `ends` says where each expert's rows end, and the rest are zero.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hp.layout import Dim, Layout
from hp.ops import own
from hp.ops.factors import Factors, Here, Plan
from hp.ops.rules.helpers.forms import blank
from hp.ops.rules.helpers.grouped import grouped_product
from hp.ops.solver import solve
from hp.ops.table import rule

Tensor = torch.Tensor
aten = torch.ops.aten


def _op(signature: str, shapes: Callable[..., Any], tags: Any = (), returns: str = "Tensor") -> Callable[..., Any]:
    """`shapes` gives the result's shape, or a list of those."""

    def fake(*args: Any) -> Any:
        found = shapes(*args)
        return tuple(map(args[0].new_empty, found)) if isinstance(found, list) else args[0].new_empty(found)

    return lambda kernel: own.define(f"{kernel.__name__}({signature}) -> {returns}", kernel, fake, tags)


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


# The commonest experts, as one op. It makes the hidden layer for one expert at a time, so it has no work for the rows
# that are not in use. `up` is [experts, 2 * width, inputs], with the gates first, and `down` [experts, outputs, width].


def _by_expert(ends: Tensor, stacks: Sequence[Tensor], *blocks: Tensor) -> Iterator[list[Tensor]]:
    """Each expert's matrices, and its rows of the blocks."""
    for (start, end), *matrices in zip(itertools.pairwise([0, *ends[0, 0].tolist()]), *stacks):
        yield [*matrices, *(block[0, 0, start:end] for block in blocks)]


_OPERANDS = "Tensor up, Tensor down, Tensor x, Tensor shares, Tensor ends"
_NAMES: list[Any] = [[None, ("two", "f"), None], [None, None, "f"], "g r _ _", "g r _ _", "g r _"]
_HIDDEN = ["g", "r", None, ("two", "f")]


@_op(_OPERANDS, lambda up, down, x, *_: [(*x.shape[:3], w.shape[1]) for w in (down, up)], _READS, "(Tensor, Tensor)")
def swiglu_experts(up: Tensor, down: Tensor, x: Tensor, shares: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The result times the shares, and the first product. That is only for backward, and its unused rows are unset."""
    results, hidden = x.new_zeros(*x.shape[:3], down.shape[1]), x.new_empty(*x.shape[:3], up.shape[1])
    for first, second, rows, share, both, result in _by_expert(ends, (up, down), x, shares, hidden, results):
        gate, linear = torch.mm(rows, first.mT, out=both).tensor_split(2, 1)
        torch.mm(F.silu(gate).mul_(linear).mul_(share), second.mT, out=result)
    return results, hidden


@_op(
    f"{_OPERANDS}, Tensor hidden, Tensor grad",
    lambda *operands: [x.shape for x in operands[:4]],
    _READS,
    "(Tensor, Tensor, Tensor, Tensor)",
)
def swiglu_experts_backward(
    up: Tensor, down: Tensor, x: Tensor, shares: Tensor, ends: Tensor, hidden: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    grads = up.new_empty(up.shape), down.new_empty(down.shape), x.new_zeros(x.shape), shares.new_zeros(shares.shape)
    parts = _by_expert(ends, (up, down, *grads[:2]), x, shares, hidden, grad, *grads[2:])
    for first, second, of_first, of_second, rows, share, both, of_result, of_rows, of_share in parts:
        (gate, linear), of_both = both.tensor_split(2, 1), torch.empty_like(both)
        of_gate, of_linear = of_both.tensor_split(2, 1)
        opened, of_product = F.silu(gate), of_result @ second
        product = opened * linear
        torch.sum(torch.mul(of_product, product, out=of_gate), 1, keepdim=True, out=of_share)
        torch.mm(of_result.mT, product.mul_(share), out=of_second)
        torch.mul(of_product.mul_(share), opened, out=of_linear)
        aten.silu_backward.grad_input(of_product.mul_(linear), gate, grad_input=of_gate)
        torch.mm(of_both, first, out=of_rows)
        torch.mm(of_both.mT, rows, out=of_first)
    return grads


def _leaving_the_weights(ins: list[Any], outs: list[Any], operands: list[Layout], out: Sequence[Tensor]) -> Plan:
    """As for `times_experts`. The first two operands are stacks of experts, and so is any result of three dims."""
    ranks, experts = operands[4].dims[1], operands[0].dims[0]
    rest = [x.with_dim(0, Dim.whole(experts.size)).without(ranks.axes) for x in operands[:2]]
    forms = [blank((ranks.size, *x.shape[1:]), x.dtype) if x.ndim == 3 else x for x in out]
    plan = solve(Factors(ins, outs, whole="two", sizes={"two": 2}), [*rest, *operands[2:]], forms)
    stacks = [x.with_dim(0, experts) for x in plan.in_layouts[:2]]
    made = tuple(x.with_dim(0, experts) if x.ndim == 3 else x for x in plan.out_layouts)
    return Plan((*stacks, *plan.in_layouts[2:]), made)


@rule(swiglu_experts)
def _swiglu(*, operands: list[Layout], out: Any) -> Plan:
    return _leaving_the_weights(_NAMES, ["g r _ _", _HIDDEN], operands, out)


@rule(swiglu_experts_backward)
def _swiglu_backward(*, operands: list[Layout], out: Any) -> Plan:
    of_stacks = [["r", *names[1:]] for names in _NAMES[:2]]
    return _leaving_the_weights([*_NAMES, _HIDDEN, "g r _ _"], [*of_stacks, *_NAMES[2:4]], operands, out)
