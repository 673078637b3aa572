"""The forms that many rules take, and the small parts of their steps and kernels."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.layout.dim import Span
from hp.ops.factors import Factors, Here, Kernel, Run, Steps, dims, wrap_dim
from hp.ops.schema import results, schema_of
from hp.ops.solver import solve


def elementwise(operands: list[Any], out: Any, **options: Any) -> Factors:
    return Factors(map(dims, operands), map(dims, results(out)), skip_empty=False, **options)


def along(x: Layout, dim: Any, ins: int = 1, outs: int = 1, **options: Any) -> Factors:
    """For an op that needs `dim` whole, which may be a list. Its operands and results all have the dims of `x`."""
    return Factors([dims(x)] * ins, [dims(x)] * outs, whole=dims(x)[dim], **options)


def reduced_dims(x: Layout, dim: Any) -> list[int]:
    """The dims that a `dim` argument means: all of them, if it is absent or empty."""
    if dim is None or dim == [] or not x.ndim:
        return list(range(x.ndim))
    return [wrap_dim(d, x.ndim) for d in (dim if isinstance(dim, list | tuple) else [dim])]


def reduction(x: Layout, over: list[int], keepdim: bool, results: int = 1, **options: Any) -> Factors:
    kept = [None if d in over else name for d, name in enumerate(dims(x)) if keepdim or d not in over]
    return Factors([dims(x)], [kept] * results, **options)


def batched(signature: str, operands: Sequence[Any], out: Any, **options: Any) -> Factors:
    """Factors from the names of each tensor's last dims, as in einsum. The dims before those broadcast.

    `_` is a dim that must be whole. On each side, the last entry serves for any further tensors.
    """

    def named(cores: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        padded = [*cores, *[cores[-1]] * len(tensors)]
        return [
            # A result that wasn't asked for is an empty vector.
            None if t is None or t.ndim < len(core) or t.shape == (0,) else [*range(len(core) - t.ndim, 0), *core]
            for t, core in zip(tensors, padded)
        ]

    cores = Factors(signature)
    return Factors(named(cores.ins, operands), named(cores.outs, results(out)), **options)


def sized(name: str) -> Kernel:
    """The op, with the argument that gives its result's shape made local."""
    return lambda here, *shards: here.call(*shards, **{name: here.shape})


def blank(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A result without data, for the solver."""
    return torch.empty(shape, dtype=dtype, device="meta")


def without_meta(factors: Factors, operands: Sequence[Any], outs: Sequence[torch.Tensor]) -> Steps:
    """For an op whose results' shapes torch can't tell without data. `outs` are blanks of them."""
    plan = solve(factors, operands, outs)
    layouts = [out if out.numel else out.reduced for out in plan.out_layouts]  # an empty result is no sum of terms

    def kernel(here: Here, *shards: Any) -> Any:
        if any(dim.axes and not dim.length(here.coords) for t in plan.in_layouts if t for dim in t.dims):
            return [shards[0].new_zeros(t.local_shape(here.coords), dtype=t.dtype) for t in layouts]
        return (plan.kernel or dense_call)(here, *shards)

    def steps(run: Run, *tensors: Any) -> Any:
        moved = (t if t is None else run.move(t, layout) for t, layout in zip(tensors, plan.in_layouts))
        made = run.local(kernel, layouts, *moved)
        return tuple(made) if len(made) > 1 else made[0]

    return Steps(steps)


def crosses(x: Layout, over: Iterable[int]) -> bool:
    """Whether work along these dims spans ranks."""
    return x.numel > 0 and any(x.dims[d].axes for d in over)


def in_one_piece(dim: Dim) -> Dim:
    """`dim`, or a dim over the same axes of which each rank holds one span."""
    return dim if len(dim) == 1 else dim.contiguous()


def pending_over(x: Layout, axes: Iterable[str], kind: str = "sum") -> Layout:
    """`x` as a reduction that is pending over those of `axes` that don't split it."""
    return x.replace(pending={axis: kind for axis in axes if axis not in x.split_axes})


def with_whole(x: Layout, d: int) -> Layout:
    """Dim `d` whole, each of its axes given to the dim with the most left to split. With none, it is gathered."""
    new = x.reduced.with_dim(d, Dim.whole(x.shape[d]))
    for axis in x.dims[d].axes:
        room = {e: dim.longest for e, dim in enumerate(new.dims) if e != d and dim.longest > 1}
        if room:
            e = max(room, key=room.__getitem__)
            new = new.with_dim(e, new.dims[e].subdivided(x.mesh, [axis]))
    return new


def settled(run: Run, x: torch.Tensor) -> torch.Tensor:
    return run.move(x, run.layout(x).reduced)


def dense_call(here: Here, *shards: Any, **changes: Any) -> Any:
    """For kernels that take contiguity for granted: a shard cut from a whole tensor may be a strided view."""
    return here.call(*(shard if shard is None else shard.contiguous() for shard in shards), **changes)


def check_floating(op: Op, x: Layout) -> None:
    if not x.dtype.is_floating_point:  # the meta kernels let this through
        raise NotImplementedError(f'"{schema_of(op).name}" not implemented for {x.dtype}')


def fitted(shard: torch.Tensor, have: dict[int, Span], want: dict[int, Span], value: Any = 0) -> torch.Tensor:
    """A new tensor with the spans `want` of some dims, from one with the spans `have`. What it lacks is `value`."""
    pads = [0] * 2 * shard.ndim
    for d, (start, stop) in want.items():
        low, high = max(start, have[d][0]), min(stop, have[d][1])
        shard = shard.narrow(d, low - have[d][0], high - low) if high > low else shard.narrow(d, 0, 0)
        at = 2 * (d % shard.ndim)
        pads[at : at + 2] = (stop - high, low - start) if high > low else (stop - start, 0)
    return torch.ops.aten.constant_pad_nd(shard, pads[::-1], value)


def resized(x: torch.Tensor, shape: Sequence[int], fill: float = 0) -> torch.Tensor:
    """Cut or padded at the end of each dim."""
    if x.shape == tuple(shape):
        return x
    new, common = x.new_full(shape, fill), tuple(map(slice, map(min, x.shape, shape)))
    new[common] = x[common]
    return new
