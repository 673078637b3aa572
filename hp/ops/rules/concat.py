"""Joining tensors, or copies of one."""

import itertools
from collections.abc import Sequence

import torch

from hp.layout import Dim, Layout
from hp.ops.factors import ANY, Factors, Plan, Steps, dims, wrap_dim
from hp.ops.solver import solve
from hp.ops.table import rule


@rule("stack")
def stack(tensors: Sequence[Layout], dim: int) -> Factors:
    first = tensors[0]
    if mismatched := [(i, t) for i, t in enumerate(tensors) if t.shape != first.shape]:
        i, other = mismatched[0]
        raise RuntimeError(
            f"stack expects each tensor to be equal size, but got {list(first.shape)} at entry 0 "
            f"and {list(other.shape)} at entry {i}"
        )
    d, names = wrap_dim(dim, first.ndim + 1), dims(first)
    return Factors([names] * len(tensors), [[*names[:d], None, *names[d:]]], passes=ANY, skip_empty=False)


def _joined(pieces: Sequence[Dim], spans: Sequence[range]) -> Dim:
    """The split of a concatenation: one that leaves every piece where it is, if there is one."""
    split = [(piece, span) for piece, span in zip(pieces, spans) if piece.axes and span]
    total = spans[-1].stop
    if not split:
        return Dim.whole(total)
    largest, span = max(split, key=lambda pair: pair[0].size)
    if largest.size == total:  # the others are empty, as a new cache of keys is
        return largest
    if all(piece in (largest, Dim.whole(largest.size)) for piece in pieces if piece.size) and len(split) > 1:
        return Dim.flatten([Dim.whole(total // largest.size), largest])
    if all(len(piece) == 1 and piece.axes == largest.axes for piece, _ in split):
        sizes = [sum(column) for column in zip(*(piece[0].sizes for piece, _ in split))]
        for piece, span in zip(pieces, spans):
            if not piece.axes:  # a whole piece goes to the last rank that has anything before it
                before = [rank for p, at in split if at.stop <= span.start for rank, n in enumerate(p[0].sizes) if n]
                sizes[max(before, default=0)] += len(span)
        candidate = Dim([largest[0].with_sizes(sizes)])
        if all(candidate.sliced(span) == piece for piece, span in split):
            return candidate
    return largest.contiguous(total)


@rule("cat")
def cat(tensors: Sequence[Layout], dim: int, *, out: torch.Tensor) -> Plan | Steps:
    real = [i for i, t in enumerate(tensors) if t.ndim == out.ndim]
    if len(real) < len(tensors):  # torch lets a 1-d empty tensor stand in any list, and only its dtype counts
        return Steps(lambda run, *xs: run.call(tensors=[xs[i] for i in real]).to(out.dtype))
    d, names = wrap_dim(dim, out.ndim), dims(out)
    others = [None if i == d else name for i, name in enumerate(names)]
    # Solve the other dims first: an axis that one of them takes can't split this one.
    plan = solve(Factors([others] * len(tensors), [others], passes=ANY), tensors, [out])
    taken = plan.out_layouts[0].axes
    spans = [
        range(*span) for span in itertools.pairwise(itertools.accumulate((t.shape[d] for t in tensors), initial=0))
    ]
    joined = _joined([t.dims[d].without(taken) for t in tensors], spans)
    ins = tuple(layout.with_dim(d, joined.sliced(span)) for layout, span in zip(plan.in_layouts, spans))
    return Plan(ins, (plan.out_layouts[0].with_dim(d, joined),))


@rule("repeat")
def repeat(x: Layout, repeats: Sequence[int], *, out: torch.Tensor) -> Plan:
    """Each rank repeats its own part, which interleaves a split dim."""
    own = [Dim.whole(1)] * (out.ndim - x.ndim) + list(x.dims)
    return Plan((x,), (x.replace(dims=[Dim.flatten([Dim.whole(n), dim]) for n, dim in zip(repeats, own)]),))
