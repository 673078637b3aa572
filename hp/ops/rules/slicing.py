"""Slices, selections and splits. Along a split dim they stay where they are, as ragged views."""

import itertools
from collections.abc import Sequence

import torch

from hp.layout import Coords, Dim, Layout
from hp.ops.factors import Here, Plan, Run, Steps, wrap_dim
from hp.ops.schema import Kwargs, results
from hp.ops.table import rule


def _local_slice(shard: torch.Tensor, d: int, whole: Dim, part: Dim, indices: range, coords: Coords) -> torch.Tensor:
    """A rank's share of `indices`, which `part` describes, as a view of its shard of `whole`."""
    if not (length := part.length(coords)):
        return shard.narrow(d, 0, 0)
    start = whole.before(coords, indices[part.runs(coords)[0][0]])
    step = whole.before(coords, indices[_second(part, coords)]) - start if length > 1 else 1
    return torch.ops.aten.slice.Tensor(shard, d, start, start + (length - 1) * step + 1, step)


def _second(dim: Dim, coords: Coords) -> int:
    runs = dim.runs(coords)
    return runs[0][0] + 1 if runs[0][1] - runs[0][0] > 1 else runs[1][0]


def _sliceable(dim: Dim, pieces: Sequence[range]) -> Dim:
    """`dim` itself if each piece is a strided view of its shards; else the same axes, cut contiguously."""
    inner = dim.size // max(dim[0].size, 1)
    regular = lambda r: len(dim) == 1 or r.step == 1 or len(r) < 2 or r.step % inner == 0 or _sliceable_within(dim, r)
    return dim if all(regular(piece) and dim.sliced(piece) is not None for piece in pieces) else dim.contiguous()


def _sliceable_within(dim: Dim, indices: range) -> bool:
    return indices[0] // dim[-1].size == indices[-1] // dim[-1].size


def _pieces_of(x: Layout, dim: int, pieces: Sequence[range]) -> Plan:
    d = wrap_dim(dim, x.ndim)
    whole = _sliceable(x.dims[d], pieces)
    parts = [part for piece in pieces if (part := whole.sliced(piece)) is not None]

    def kernel(here: Here, shard: torch.Tensor) -> Sequence[torch.Tensor]:
        lengths = [part.length(here.coords) for part in parts]
        if len(pieces) > 1 and sum(lengths) == shard.shape[d]:
            return shard.split_with_sizes(lengths, d)
        return [_local_slice(shard, d, whole, part, piece, here.coords) for part, piece in zip(parts, pieces)]

    return Plan((x.with_dim(d, whole),), tuple(x.with_dim(d, part) for part in parts), kernel)


@rule("slice.Tensor")
def slice_(x: Layout, dim: int, start: int | None, end: int | None, step: int) -> Plan:
    indices = range(x.shape[dim])[start:end:step]
    if x.dims[dim].axes:
        return _pieces_of(x, dim, [indices])
    return Plan((x,), (x.with_dim(dim, Dim.whole(len(indices))),))


@rule("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(x: Layout, dim: int, *, out: Sequence[torch.Tensor]) -> Plan:
    cuts = itertools.accumulate((piece.shape[dim] for piece in results(out)), initial=0)
    return _pieces_of(x, dim, [range(*span) for span in itertools.pairwise(cuts)])


def _selections(x: Layout, dim: int, indices: Sequence[int]) -> Plan:
    """Each index stays with the rank that owns it. The others hold scratch space of its shape."""
    d = wrap_dim(dim, x.ndim)
    along, rest = x.dims[d], x.dims[:d] + x.dims[d + 1 :]
    owners = [along.owner(index) for index in indices]

    def kernel(here: Here, shard: torch.Tensor) -> list[torch.Tensor]:
        mine = [owner.items() <= here.coords.items() for owner in owners]
        scratch = shard if all(mine) else shard.new_empty(here.shape)
        return [shard.select(d, along.before(here.coords, i)) if own else scratch for i, own in zip(indices, mine)]

    return Plan((x,), tuple(x.replace(dims=rest, owners=owner) for owner in owners), kernel)


@rule("select.int")
def select(x: Layout, dim: int, index: int) -> Plan:
    return _selections(x, dim, [index % x.shape[dim]])


@rule("unbind.int")
def unbind(x: Layout, dim: int) -> Plan:
    return _selections(x, dim, range(x.shape[dim]))


def _into_zeros(grad: Layout, dim: int, size: int, selected: bool, like: Layout | None) -> Layout:
    """The layout of the zeros that a piece's gradient is written into."""
    d = wrap_dim(dim, grad.ndim + selected)
    if like is None:
        along = Dim.whole(size) if selected else grad.dims[d].contiguous(size)
        return grad.replace(dims=[*grad.dims[:d], along, *grad.dims[d + (not selected) :]])
    return like.replace(dtype=grad.dtype, owners=(), pending=[m for m in grad.pending if m[0] not in like.split_axes])


def _piece(x: torch.Tensor, bound: Kwargs) -> torch.Tensor:
    """The selection or the slice that the op's arguments name."""
    if "index" in bound:
        return x.select(bound["dim"], bound["index"])
    return torch.ops.aten.slice.Tensor(x, bound["dim"], bound["start"], bound["end"], bound["step"])


@rule("slice_backward select_backward")
def piece_backward(
    grad: Layout, input_sizes: Sequence[int], dim: int, *, bound: Kwargs, like: Layout | None
) -> Plan | Steps:
    layout = _into_zeros(grad, dim, input_sizes[dim], "index" in bound, like)
    if any(kind != "sum" for _, kind in layout.pending):
        layout = layout.reduced
    if "index" not in bound and not layout.dims[dim].axes and grad is layout.with_dim(dim, Dim.whole(grad.shape[dim])):
        return Plan((grad,), (layout,), lambda here, shard: here.call(shard, input_sizes=here.shape))

    start = layout
    if "index" not in bound:  # zeros of which the slice is no local view would travel both ways
        indices = range(input_sizes[dim])[bound["start"] : bound["end"] : bound["step"]]
        start = layout.with_dim(dim, _sliceable(layout.dims[dim], [indices]))

    def steps(run: Run, grad: torch.Tensor) -> torch.Tensor:
        zeros = run.local(lambda here, shard: shard.new_zeros(here.shape), start, grad.new_empty(()))
        _piece(zeros, bound).copy_(grad)
        return run.move(zeros, layout)

    return Steps(steps)


@rule("slice_scatter select_scatter")
def piece_scatter(*, bound: Kwargs) -> Steps:
    def steps(run: Run, x: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
        out = x.clone()
        _piece(out, bound).copy_(src)
        return out

    return Steps(steps)
