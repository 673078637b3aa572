"""Masks, and other ops whose sizes depend on data. Only counts travel, and the results are ragged."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hp.layout import Dim, Layout
from hp.ops.factors import Factors, Here, Run, Steps
from hp.ops.table import rule


def _in_order(dim: Dim) -> Dim:
    """A split in which each rank's indices follow those of the rank before."""
    return dim if len(dim) == 1 else dim.contiguous()


def _counted(run: Run, counts: torch.Tensor, along: Dim) -> tuple[torch.Tensor, Dim]:
    """A vector of counts, or a mask, split as `along`; and the dim that has each index as often as it says."""
    layout = run.layout(counts).reduced
    mesh, spans = layout.mesh, along[0].spans
    split = run.move(counts, layout.with_dim(0, along))
    if layout.split_axes:
        each = Layout.of(mesh, [Dim.chunked(mesh, len(spans), along.axes)], torch.int64)
        sums = run.local(lambda here, shard: shard.sum(0, True), each, split)
    else:
        all_sums = lambda here, whole: torch.stack([whole[start:stop].sum() for start, stop in spans])
        sums = run.local(all_sums, Layout.replicated(mesh, [len(spans)], torch.int64), run.move(counts, layout))
    return split, Dim.ragged(mesh, run.read(sums), along.axes)


def _places(mask: torch.Tensor, count: int) -> torch.Tensor:
    return torch.nonzero_static(mask, size=count).squeeze(1)


def _unravelled(flat: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    columns = [flat // max(math.prod(shape[d + 1 :]), 1) % max(size, 1) for d, size in enumerate(shape)]
    return torch.stack(columns, 1) if columns else flat[:, None][:, :0]


def _aligned(run: Run, x: torch.Tensor, mask: torch.Tensor, d: int) -> tuple[torch.Tensor, torch.Tensor, Layout]:
    """`x` with the dims from `d` that `mask` covers made one, the mask split alike, and the layout of `x[mask]`."""
    x, mask = x.flatten(d, d + mask.ndim - 1), mask.bool().reshape(-1)
    layout = run.layout(x)
    along = _in_order(layout.dims[d] if layout.dims[d].axes else run.layout(mask).dims[0].without(layout.axes))
    mask, picked = _counted(run, mask, along)
    return run.move(x, layout.with_dim(d, along)), mask, layout.with_dim(d, picked)


def select_masked(run: Run, x: torch.Tensor, mask: torch.Tensor, d: int = 0) -> torch.Tensor:
    x, mask, layout = _aligned(run, x, mask, d)
    return run.local(lambda here, x, mask: x.index_select(d, _places(mask, here.shape[d])), layout, x, mask)


def put_masked(run: Run, x: torch.Tensor, mask: torch.Tensor, d: int, values: Any, accumulate: bool) -> torch.Tensor:
    """`x` with `values(shape)` at the mask, where `shape` is that of `x[mask]`."""
    if accumulate and any(kind != "sum" for _, kind in run.layout(x).pending):
        x = run.move(x, run.layout(x).reduced)
    flat, mask, layout = _aligned(run, x, mask, d)

    def kernel(here: Here, x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.index_put(x, [*[None] * d, _places(mask, value.shape[d])], value, accumulate)

    return run.local(kernel, run.layout(flat), flat, mask, run.move(values(layout.shape), layout)).view(x.shape)


@rule("nonzero")
def nonzero(x: Layout) -> Steps:
    def kernel(here: Here, mask: torch.Tensor) -> torch.Tensor:
        start, _ = here.ins[0].dims[0][0].span(here.coords)
        return _unravelled(_places(mask, here.shape[0]) + start, x.shape)

    def steps(run: Run, tensor: torch.Tensor) -> torch.Tensor:
        mask = tensor.bool().reshape(-1)
        mask, found = _counted(run, mask, _in_order(run.layout(mask).dims[0]))
        return run.local(kernel, Layout.of(x.mesh, [found, Dim.whole(x.ndim)], torch.int64), mask)

    return Steps(steps)


@rule("nonzero_static")
def nonzero_static(x: Layout, size: int, fill_value: int) -> Steps:
    def steps(run: Run, tensor: torch.Tensor) -> torch.Tensor:
        so_far = tensor.bool().reshape(-1).cumsum(0)
        flat = torch.searchsorted(so_far, torch.arange(1, size + 1, device=tensor.device))
        return _unravelled(flat, x.shape).masked_fill((flat == x.numel).unsqueeze(1), fill_value)

    return Steps(steps)


def _check_mask(name: str, mask: Layout) -> None:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}: expected BoolTensor for mask, but got {mask.dtype}")


@rule("masked_select")
def masked_select(x: Layout, mask: Layout) -> Steps:
    _check_mask("masked_select", mask)
    return Steps(lambda run, x, mask: select_masked(run, *(t.reshape(-1) for t in torch.broadcast_tensors(x, mask))))


def _turns(mask: torch.Tensor, otherwise: int) -> torch.Tensor:
    """For each element that is set, how many are set before it."""
    return (mask.reshape(-1).cumsum(0) - 1).view(mask.shape).where(mask, otherwise)


@rule("masked_scatter")
def masked_scatter(x: Layout, mask: Layout, source: Layout) -> Steps:
    """A split source goes to where it is needed, which takes reading counts. A whole one needs none, so jit can."""
    _check_mask("masked_scatter", mask)

    def steps(run: Run, x: torch.Tensor, mask: torch.Tensor, supply: torch.Tensor) -> torch.Tensor:
        x, mask = torch.broadcast_tensors(x, mask)
        supply = supply.reshape(-1)
        if source.split_axes or not source.numel:
            first = lambda shape: supply.narrow(0, 0, shape[0])  # raises if there are too few
            return put_masked(run, x.reshape(-1), mask.reshape(-1), 0, first, False).view(x.shape)
        return supply.gather(0, _turns(mask, 0).view(-1)).view(x.shape).where(mask, x)

    return Steps(steps)


@rule("masked_scatter_backward")
def masked_scatter_backward(grad: Layout, mask: Layout, sizes: Sequence[int], *, like: Layout | None) -> Steps:
    count = math.prod(sizes)

    def steps(run: Run, grad: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if like is None:
            grad, mask = torch.broadcast_tensors(grad, mask)
            zeros = torch.zeros(count + 1, dtype=grad.dtype, device=grad.device)
            return zeros.index_put([_turns(mask, count)], grad, True)[:count].view(sizes)
        layout = Layout.of(like.mesh, [Dim.flatten(like.dims)], grad.dtype)
        zeros = run.local(lambda here, scalar: scalar.new_zeros(here.shape), layout, grad.new_empty(()))
        used = grad.masked_select(mask)
        zeros[: len(used)].copy_(used)
        return zeros.view(sizes)

    return Steps(steps)


@rule("repeat_interleave.Tensor")
def repeat_interleave(repeats: Layout, output_size: int | None) -> Factors | Steps:
    if repeats.ndim != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if output_size is not None:  # given so that nothing is read, and without reading no rank knows its share
        return Factors("_ -> _")

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        start, _ = here.ins[0].dims[0][0].span(here.coords)
        return here.call(shard, output_size=here.shape[0]) + start

    def steps(run: Run, counts: torch.Tensor) -> torch.Tensor:
        along = _in_order(repeats.dims[0])
        counts = run.move(counts, repeats.reduced.with_dim(0, along))
        _, repeated = _counted(run, counts.clamp(min=0), along)  # the kernel refuses a negative one
        return run.local(kernel, Layout.of(repeats.mesh, [repeated], repeats.dtype), counts)

    return Steps(steps)
