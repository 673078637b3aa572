"""Ops that move elements along a dim, or treat them by their position. At most a halo travels, except in a flip."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Dim, Layout
from hp.layout.dim import Span
from hp.ops.factors import ANY, Factors, Here, Plan, Run, Steps, dims, wrap_dim
from hp.ops.rules.helpers.forms import along, fitted, in_one_piece
from hp.ops.rules.helpers.locate import positions
from hp.ops.schema import schema_of
from hp.ops.table import rule

aten = torch.ops.aten


def _margins(x: Layout, pad: Sequence[int]) -> dict[int, Span]:
    """What is added before and after each dim that changes."""
    return {x.ndim - 1 - i // 2: (pad[i], pad[i + 1]) for i in range(0, len(pad), 2) if pad[i] or pad[i + 1]}


@rule("constant_pad_nd")
def constant_pad(x: Layout, pad: Sequence[int], value: Any, *, out: torch.Tensor) -> Plan:
    """Every element stays where it is. The ranks at the two ends take the margins."""
    margins = _margins(x, pad)
    source = result = x if value == 0 and all(kind == "sum" for _, kind in x.pending) else x.reduced
    for d, (before, _) in margins.items():
        dim, size = in_one_piece(x.dims[d]), out.shape[d]
        cuts = [cut and (size if cut == dim.size else min(max(cut + before, 0), size)) for cut, _ in dim[0].spans]
        source = source.with_dim(d, dim)
        result = result.with_dim(d, Dim.windows(x.mesh, size, itertools.pairwise([*cuts, size]), dim.axes))

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        own = {d: source.dims[d][0].span(here.coords) for d in margins}
        have = {d: (start + margins[d][0], stop + margins[d][0]) for d, (start, stop) in own.items()}
        return fitted(shard, have, {d: result.dims[d][0].span(here.coords) for d in margins}, value)

    return Plan((source,), (result,), kernel if any(x.dims[d].axes for d in margins) else None)


def _edges(x: torch.Tensor, padded: torch.Tensor, d: int, before: int, after: int, reflects: bool) -> Any:
    """Each margin of `padded`, with the part of `x` that fills it."""
    size = x.shape[d]
    if before > 0:
        yield padded.narrow(d, 0, before), x.narrow(d, 1, before) if reflects else x.narrow(d, 0, 1)
    if after > 0:
        edge = x.narrow(d, size - 1 - after, after) if reflects else x.narrow(d, size - 1, 1)
        yield padded.narrow(d, padded.shape[d] - after, after), edge


def _pad_one(x: torch.Tensor, d: int, before: int, after: int) -> torch.Tensor:
    return aten.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - d) + [before, after])


# Whether each of these reflects the edge, or repeats it.
_EDGE_PADS = {f"{kind}_pad{n}d": kind == "reflection" for kind in ("reflection", "replication") for n in (1, 2, 3)}


@rule(*_EDGE_PADS)
def edge_pad(x: Layout, padding: Sequence[int], *, op: Op) -> Factors | Steps:
    margins, reflects = _margins(x, padding), _EDGE_PADS[schema_of(op).name]
    if not any(x.dims[d].axes for d in margins):
        return along(x, list(margins))

    def steps(run: Run, x: torch.Tensor) -> torch.Tensor:
        for d, (before, after) in margins.items():
            padded = _pad_one(x, d, max(before, 0), max(after, 0))
            for margin, edge in _edges(x, padded, d, before, after, reflects):
                margin.copy_(
                    edge.flip(d) if reflects else edge.repeat([margin.shape[d] if k == d else 1 for k in range(x.ndim)])
                )
            x = _pad_one(padded, d, min(before, 0), min(after, 0)) if min(before, after) < 0 else padded
        return x

    return Steps(steps)


def _summed_at(run: Run, margin: torch.Tensor, edge: Layout, d: int) -> torch.Tensor:
    """The sum of a margin, taken by the rank that owns the edge, so that nothing is left pending."""
    size = margin.shape[d]
    near = run.move(margin, edge.with_dim(d, Dim.flatten([Dim.whole(size), edge.dims[d]])))
    return run.local(lambda here, shard: shard.unflatten(d, (size, here.shape[d])).sum(d), edge, near)


@rule(*(f"{name}_backward" for name in _EDGE_PADS))
def edge_pad_backward(grad: Layout, x: Layout, padding: Sequence[int], *, op: Op) -> Factors | Steps:
    margins, reflects = _margins(x, padding), _EDGE_PADS[schema_of(op).name.removesuffix("_backward")]
    if not any(x.dims[d].axes or grad.dims[d].axes for d in margins):
        return along(x, list(margins), ins=2, unread=[1])

    def steps(run: Run, grad: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        for d, (before, after) in margins.items():
            padded = _pad_one(grad, d, -min(before, 0), -min(after, 0)) if min(before, after) < 0 else grad
            grad = _pad_one(padded, d, -max(before, 0), -max(after, 0))
            for margin, edge in _edges(grad, padded, d, before, after, reflects):
                edge.add_(margin.flip(d) if reflects else _summed_at(run, margin, run.layout(edge).reduced, d))
        return grad

    return Steps(steps)


@rule("flip")
def flip(x: Layout, over: Sequence[int]) -> Plan:
    """Each rank fetches the mirror image of its own span."""
    source = result = x
    for d in (wrap_dim(d, x.ndim) for d in over if x.ndim):
        dim = in_one_piece(x.dims[d])
        mirrored = [(dim.size - stop, dim.size - start) for start, stop in dim[0].spans]
        source, result = source.with_dim(d, Dim.windows(x.mesh, dim.size, mirrored, dim.axes)), result.with_dim(d, dim)
    return Plan((source,), (result,))


@rule("roll")
def roll(x: Layout, shifts: Sequence[int], over: Sequence[int]) -> Factors | Steps:
    if not x.numel or not any(x.dims[d].axes for d in over or range(x.ndim)):
        return Factors([dims(x)], [dims(x)], passes=ANY)
    if not over:
        return Steps(lambda run, t: run.move(run.call(t.reshape(-1), dims=[0]).reshape(x.shape), x))

    def steps(run: Run, x: torch.Tensor) -> torch.Tensor:
        for shift, d in zip(shifts, over):
            size, layout = x.shape[d], run.layout(x).reduced
            layout = layout.with_dim(d, in_one_piece(layout.dims[d]))
            source, x = run.move(x, layout), run.local(lambda here, t: t.new_empty(here.shape), layout, x)
            head = shift % size
            x.narrow(d, 0, head).copy_(source.narrow(d, size - head, head))
            x.narrow(d, head, size - head).copy_(source.narrow(d, 0, size - head))
        return x

    return Steps(steps)


@rule("tril triu")
def triangle(x: Layout, diagonal: int, *, op: Op) -> Plan:
    x = x.reduced

    def kernel(here: Here, shard: torch.Tensor) -> torch.Tensor:
        if all(len(dim) == 1 for dim in x.dims[-2:]):
            row, column = (dim[0].span(here.coords)[0] for dim in x.dims[-2:])
            return here.call(shard, diagonal=diagonal + row - column)
        rows, columns = (positions(dim, here.coords, shard.device) for dim in x.dims[-2:])
        on = columns - rows[:, None]  # the diagonal that each element is on
        return shard.masked_fill(on > diagonal if op is aten.tril.default else on < diagonal, 0)

    return Plan((x,), (x,), kernel if any(dim.axes for dim in x.dims[-2:]) else None)
