"""Working through a shard a slab at a time.

A formula such as `exp(x.float() - largest)` makes a temporary for each step, each several times the size of a bfloat16
shard, where torch's own kernel makes none. On one slab of the shard at a time, they add up to a fraction of it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hp.layout import Dim, Layout
from hp.ops.factors import Here, Run

Tensor = torch.Tensor
MOST_SLABS = 16  # a traced program has the formula once for each
LEAST_ELEMENTS = 1 << 20  # in a slab, so that its kernels are worth their launches


def slabs(shard: Tensor, d: int) -> Sequence[Tensor]:
    """Views that make up the shard along dim `d`. There is at least one."""
    count = min(shard.numel() // LEAST_ELEMENTS, MOST_SLABS)
    return shard.chunk(count, d) if count > 1 else [shard]


def roomiest(shard: Tensor) -> int:
    """The first dim that is long enough for every slab, or else the longest."""
    return max(range(shard.ndim), key=lambda d: min(shard.shape[d], MOST_SLABS))


def widened(x: Tensor) -> Tensor:
    """In the precision that torch's kernels accumulate in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def summary(x: Layout, over: Sequence[int], kind: str, dtype: torch.dtype) -> Layout:
    """The layout of each rank's own reduction of its shard, with the dims kept."""
    kept = [Dim.whole(1) if d in over else dim for d, dim in enumerate(x.dims)]
    return Layout.of(x.mesh, kept, dtype, {axis: kind for d in over for axis in x.dims[d].axes})


@functools.lru_cache(maxsize=1024)
def _aligned(own: Layout, model: Layout) -> Layout:
    pairs = zip(own.whole.dims, model.dims[model.ndim - own.ndim :])
    return own.whole.replace(dims=[theirs if theirs.size == mine.size else mine for mine, theirs in pairs])


def beside(run: Run, x: Tensor, *others: Any) -> list[Any]:
    """Reduced, and laid out to broadcast with `x` where it is: a weight's split must not move the activations."""
    model = run.layout(x)
    return [t if t is None else run.move(t, _aligned(run.layout(t), model)) for t in (x, *others)]


def _wide_slabs(d: int, shard: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
    """Each slab with the parts of the others that broadcast with it, all widened."""
    back, start = d - shard.ndim, 0
    for slab in slabs(shard, d):
        parts = []
        for t in others:
            if t is not None and slab is not shard and t.ndim >= -back and t.shape[back] > 1:
                t = t.narrow(back, start, slab.shape[d])
            parts.append(t if t is None else widened(t))
        yield [widened(slab), *parts]
        start += slab.shape[d]


def sums(run: Run, formula: Callable[..., Any], count: int, over: Sequence[int], x: Tensor, *others: Any) -> Tensor:
    """The sums over some dims of the `count` tensors that `formula(x, *others)` lists, element by element.

    They are wide, keep their dims, are stacked so that one collective reduces them all, and are left pending.
    """
    operands = beside(run, x, *others)
    each = summary(run.layout(x), over, "sum", torch.promote_types(x.dtype, torch.float32))

    def kernel(here: Here, shard: Tensor, *rest: Any) -> Tensor:
        d = roomiest(shard)
        parts = (
            torch.stack([term.sum(list(over), keepdim=True) if over else term for term in formula(*wide)])
            for wide in _wide_slabs(d, shard, *rest)
        )
        return (functools.reduce(torch.add, parts) if d in over else torch.cat(list(parts), d + 1)).to(each.dtype)

    return run.local(kernel, each.replace(dims=[Dim.whole(count), *each.dims]), *operands)


def mapped(run: Run, formula: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    """`formula(x, *others)`, element by element and in wide precision, with the dtype, split and strides of `x`."""
    operands = beside(run, x, *others)
    if not x.is_contiguous():  # `run.local` makes contiguous results, so it gets the dims in their order in memory
        order = sorted(range(x.ndim), key=lambda d: -x.stride()[d])
        # Not `view`: where one rank holds all of a dim, that may hand the split to a new dim of size 1.
        operands = [t if t is None else t[(None,) * (x.ndim - t.ndim)].permute(order) for t in operands]

    def kernel(here: Here, shard: Tensor, *rest: Any) -> Tensor:
        d = roomiest(shard)
        if len(slabs(shard, d)) == 1:
            return formula(*next(_wide_slabs(d, shard, *rest))).to(shard.dtype)
        result = shard.new_empty(shard.shape)
        for part, wide in zip(slabs(result, d), _wide_slabs(d, shard, *rest)):
            part.copy_(formula(*wide))
        return result

    result = run.local(kernel, run.layout(operands[0]), *operands)
    return result if x.is_contiguous() else result.permute([order.index(d) for d in range(x.ndim)])
