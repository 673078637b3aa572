"""Reading and writing at indices of a whole dim, of which a rank has a part. Every shape in a kernel is static."""

from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Coords, Dim, Layout
from hp.ops.factors import ANY, Factors, Here, Kernel, Plan, Run, Steps, dims
from hp.ops.rules.helpers.forms import blank
from hp.ops.schema import schema_of
from hp.ops.solver import solve


def locate(dim: Dim, coords: Coords, index: torch.Tensor, spare: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Each index's place in this rank's shard, and whether the rank holds it.

    An index that another rank holds becomes `spare`. One that is out of range stays so, for the kernel to refuse.
    """
    valid = (index >= 0) & (index < dim.size)
    local, mine, inner = None, valid, dim.size
    for k, factor in enumerate(dim):
        (start, stop), inner = factor.span(coords), inner // max(factor.size, 1)
        digit = index // inner if inner > 1 else index
        digit = (digit % factor.size if k else digit) - start
        local = digit if local is None else local * (stop - start) + digit
        mine = mine & (digit >= 0) & (digit < stop - start)
    assert local is not None
    return torch.where(mine, local, index.masked_fill(valid, spare)), mine


def positions(dim: Dim, coords: Coords, device: torch.device) -> torch.Tensor:
    """The indices that a rank holds."""
    index = torch.arange(*dim[0].span(coords), device=device)
    for factor in dim[1:]:
        index = (index[:, None] * factor.size + torch.arange(*factor.span(coords), device=device)).flatten()
    return index


def whole_index(dim: Dim, coords: Coords, local: torch.Tensor) -> torch.Tensor:
    """The indices in the whole dim of some in a rank's shard, which isn't empty."""
    index, step = torch.zeros_like(local), 1
    for factor in reversed(dim):
        start, stop = factor.span(coords)
        index = index + (local % (stop - start) + start) * step
        local, step = local // (stop - start), step * factor.size
    return index


def from_front(index: torch.Tensor, size: int) -> torch.Tensor:
    """Indices that may count from the end, counted from the front. Raises torch's IndexError, before any write."""
    zeros = index.new_zeros(()).expand(size)[index]  # added below, so that a traced program keeps the check
    return torch.where(index < 0, index + size, index) + zeros


def with_spare(shard: torch.Tensor, d: int) -> torch.Tensor:
    """A copy with one more index along `d`, at which what belongs to other ranks can be read or written."""
    return torch.cat([shard, shard.new_zeros(*shard.shape[:d], 1, *shard.shape[d + 1 :])], d)


def only(mine: torch.Tensor, x: torch.Tensor, trailing: int = 0) -> torch.Tensor:
    """A rank's term of a sum: `x` where it is `mine`, which lacks the `trailing` last dims of `x`."""
    nothing = x.new_full((), -0.0)  # adding 0.0 would turn a -0.0 into 0.0
    return torch.where(mine.to(x.device)[(..., *[None] * trailing)], x, nothing)


def table_dims(x: Layout) -> list[Any]:
    """Names for the dims of a tensor that is looked into. An empty one is whole, so that any index is refused."""
    return [name if size else None for name, size in zip(dims(x), x.shape)]


def lookup(ins: Any, result: Any, along: Sequence[int], trailing: int, wraps: bool = False) -> Factors:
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

    return Factors(ins, [result], passes=ANY, through=[0], kernel=kernel, skip_empty=False)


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


def writing(op: Op, operands: Sequence[Any], ins: Sequence[Any], kernel: Kernel, how: str | None) -> Factors | Plan:
    """For an op that writes its last operand into its first. `how` is "set", "add", or None for any other way.

    Dims that only the indices have are whole, to keep the order of writes. Sums need no order, so there each rank
    can add its own part, and leave a pending sum.
    """
    x, source, in_place = operands[0], operands[-1], bool(schema_of(op).written)
    apart = how == "add" and (not in_place or x.numel < source.numel)
    factors = Factors(
        ins,
        [ins[0]],
        whole=() if apart else {name for names in ins for name in names or ()} - set(ins[0]),
        passes={"set": ANY, "add": "sum", None: ()}[how],
        through=[0, len(ins) - 1],
        added=[0] if apart else [],
        kernel=kernel,
        skip_empty=False,
    )
    if in_place or how != "add" or x.pending:
        return factors
    terms = [(axis, kind) for axis, kind in source.pending if kind == "sum" and axis not in x.split_axes]
    return solve(factors, [x.replace(pending=terms), *operands[1:]], [blank(x.shape, x.dtype)])
