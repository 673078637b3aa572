"""Views that rearrange dims, their gradients, and the `_copy` form of every view.

Where a plan moves the operand, the view is of a copy that aliasing keeps in step.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.ops.factors import ANY, Factors, Plan, Run, Steps, dims, wrap_dim
from hp.ops.rules.helpers.forms import sized
from hp.ops.schema import schema_of
from hp.ops.table import family, rule

aten = torch.ops.aten


@rule("alias detach lift_fresh")
def alias(x: Layout) -> Plan:
    return Plan((x,), (x,))


@rule("_conj _neg_view")
def signed(x: Layout) -> Factors:
    return Factors([dims(x)], [dims(x)], passes="sum", skip_empty=False)


@rule("permute")
def permute(x: Layout, order: Sequence[int]) -> Plan:
    return Plan((x,), (x.permuted(order),))


@rule("transpose.int t")
def transpose(x: Layout, dim0: int = 0, dim1: int = -1) -> Plan:
    a, b = wrap_dim(dim0, x.ndim), wrap_dim(dim1, x.ndim)
    return permute(x, [{a: b, b: a}.get(d, d) for d in range(x.ndim)])


@rule("unsqueeze")
def unsqueeze(x: Layout, dim: int) -> Plan:
    d = wrap_dim(dim, x.ndim + 1)
    return Plan((x,), (x.replace(dims=[*x.dims[:d], Dim.whole(1), *x.dims[d:]]),))


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of old and of new dims that hold the same elements. Dims of size 1 left over join the last."""
    i = j = 0
    while i < len(old) or j < len(new):
        a, b = i + 1, j + 1
        while (have := math.prod(old[i:a])) != (want := math.prod(new[j:b])):
            a, b = (a + 1, b) if have < want else (a, b + 1)
        if a >= len(old) or b >= len(new):
            a, b = len(old), len(new)
        yield slice(i, a), slice(j, b)
        i, j = a, b


def reshaped(x: Layout, shape: Sequence[int]) -> tuple[Layout, Layout]:
    """A layout near to `x` in which the reshape is local, and the result's."""
    if x.numel == 0:
        kept = [dim if dim.size == size else Dim.whole(dim.size) for dim, size in zip(x.dims, [*shape, *[-1] * x.ndim])]
        new = [kept[d] if d < x.ndim and x.shape[d] == size else Dim.whole(size) for d, size in enumerate(shape)]
        return x.replace(dims=kept), x.replace(dims=new)
    if not shape:
        owners = {axis: index for dim in x.dims for axis, index in dim.owner(0).items()}
        return x, x.replace(dims=(), owners=owners)
    before: list[Dim] = []
    after: list[Dim] = []
    for old, into in _groups(x.shape, shape):
        have, sizes = list(x.dims[old]), shape[into]
        flat = Dim.flatten(have)
        want = have if tuple(sizes) == x.shape[old] else flat.unflatten(sizes)
        if want is None:
            have, want = _recut(flat, x.shape[old], sizes)
        before, after = before + have, after + want
    return x.replace(dims=before), x.replace(dims=after)


def _recut(flat: Dim, old: Sequence[int], new: Sequence[int]) -> tuple[list[Dim], list[Dim]]:
    """Cut at whole rows of both shapes if each rank then gets some, as for 6 heads on 4 ranks; else gather."""
    rows = math.gcd(*(next(size for size in sizes if size > 1) for sizes in (old, new)))
    split = flat.contiguous(rows) if rows >= math.prod(flat.counts) else Dim.whole(rows)
    cut = Dim.flatten([split, Dim.whole(flat.size // rows)])
    have, want = cut.unflatten(old), cut.unflatten(new)
    assert have and want
    return have, want


@rule("view.default _unsafe_view _reshape_alias squeeze")
def view(x: Layout, *, op: Op, out: torch.Tensor) -> Plan:
    source, result = reshaped(x, out.shape)

    if not result.ndim:  # a rank that doesn't own the one element holds scratch space
        return Plan((source,), (result,), lambda _, shard: shard.view(()) if shard.numel() else shard.new_empty(()))
    reshape = torch.Tensor.reshape if op is aten._unsafe_view.default else torch.Tensor.view
    return Plan((source,), (result,), lambda here, shard: reshape(shard, *here.shape))


@rule("expand")
def expand(x: Layout, *, out: torch.Tensor, like: Layout | None) -> Factors:
    kernel = lambda here, shard: shard.expand(here.shape)
    return Factors([dims(x)], [dims(out)], passes=ANY, like=like, kernel=kernel, skip_empty=False)


@rule("view.dtype")
def view_dtype(x: Layout, *, out: torch.Tensor) -> Factors:
    return Factors([dims(x)], [dims(x)], whole=dims(x)[-1:] if out.shape != x.shape else (), skip_empty=False)


@rule("view_as_real")
def view_as_real(x: Layout) -> Factors:
    return Factors([dims(x)], [[*dims(x), None]], passes="sum", skip_empty=False)


@rule("view_as_complex")
def view_as_complex(x: Layout) -> Factors:
    d = dims(x)
    return Factors([d], [d[:-1]], whole=d[-1], passes="sum", skip_empty=False)


@rule("diagonal.default")
def diagonal(x: Layout, offset: int, dim1: int, dim2: int) -> Factors:
    d = dims(x)
    both: Any = d[dim1, dim2]
    return Factors([d], [[*(name for name in d if name not in both), None]], whole=both, passes=ANY, skip_empty=False)


@rule("unfold")
def unfold(x: Layout, dimension: int) -> Factors:
    d = dims(x)
    return Factors([d], [[*d, None]], whole=d[dimension], passes=ANY, skip_empty=False)


@rule("diagonal_scatter diagonal_backward")
def onto_diagonal(x: Layout, *, out: torch.Tensor, bound: dict[str, Any], like: Layout | None) -> Factors:
    d = dims(out)
    both: Any = d[bound["dim1"], bound["dim2"]]
    line = [*(name for name in d if name not in both), None]
    if "src" in bound:
        return Factors([d, line], [d], whole=both, passes=ANY)
    return Factors([line], [d], whole=both, passes="sum", like=like, kernel=sized("input_sizes"))


@rule("unfold_backward")
def unfold_backward(grad: Layout, dim: int, *, out: torch.Tensor) -> Factors:
    d = dims(out)
    return Factors([[*d, None]], [d], whole=d[dim], passes="sum", kernel=sized("input_sizes"))


@family(lambda op: torch.Tag.view_copy in op.tags and not schema_of(op).written)
@rule("narrow_copy _reshape_copy")
def view_copy(*, op: Op, out: Any) -> Steps:
    """The view itself, which the runtime copies, as it does any result of Steps that aliases an operand."""
    name, overload = str(op).split(".")[1:]
    view = getattr(getattr(aten, name.removesuffix("_copy"), None), overload, None)

    def steps(run: Run, x: torch.Tensor) -> Any:
        if name in ("view_copy", "_reshape_copy") and overload == "default":  # these take any strides
            return x.reshape(out.shape)
        args, kwargs = schema_of(op).unbind(run.bound)
        return view(*args, **kwargs)  # type: ignore[misc]

    return Steps(steps)
