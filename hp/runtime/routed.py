"""Rows that stay with their experts, in a user's own layer on `grouped_mm`.

Where the experts are split, a grouped product is a pending sum, in which each rank's term has the rows of its own
experts and zeros elsewhere. Reducing it would send the experts' hidden layer. But such *routed* terms never overlap, so
a pointwise op can run on each by itself, and the next grouped product finds its rows where it needs them.

A routed value is an ordinary pending sum in every other way, so whatever doesn't know of routes reduces it.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.layout import Dim, Layout
from hp.ops import meta, planner
from hp.ops.factors import Plan, Steps
from hp.ops.operand import Operand
from hp.ops.rules.helpers.locate import positions
from hp.ops.rules.pointwise import is_pointwise
from hp.ops.rules.special_matmul import is_grouped_product
from hp.ops.schema import Args, Kwargs, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of, state
from hp.runtime.runners.call import Call, Run
from hp.runtime.runners.planned import Planned
from hp.runtime.value import Plain, Value

aten = torch.ops.aten
# Linear ops that keep each row to itself, unless they work along the rows.
_ALONG_A_DIM = (aten.cat.default, aten.slice_backward.default, aten.select_backward.default, aten.stack.default)
_COPIES = (aten._to_copy.default, aten.clone.default)
_GATES = ("glu", "glu_backward", "log_sigmoid_forward", "log_sigmoid_backward")


class Route(NamedTuple):
    """Two values are routed alike if their `key`s are the same."""

    key: tuple[Any, ...]  # the memory of the product's offsets, the writes to it, and how experts and rows are split
    own: Value  # for each row, whether it is this rank's
    offsets: Value  # held, since the key has its identity

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(dict(self.own.layout.pending))


class Mark(NamedTuple):
    """On the memory of a routed value."""

    route: Route
    row_stride: int
    writes: int


def _route_of(value: Value) -> tuple[Route, int] | None:
    """And the dim of its rows, if the value is routed, or is a view with all the rows of one that is."""
    mark, operand = value.memory.mark, value.operand
    if (
        mark is None
        or mark.writes != value.memory.writes
        or not set(mark.route.axes) <= set(dict(value.layout.pending))
    ):
        return None
    (rows,) = mark.route.own.layout.dims
    steps = list(zip(operand.layout.dims, operand.stride))
    if (rows, mark.row_stride) not in steps:
        return None
    d = steps.index((rows, mark.row_stride))
    reach = value.offset + sum((dim.size - 1) * step for e, (dim, step) in enumerate(steps) if e != d)
    return (mark.route, d) if reach < mark.row_stride else None


def _mark(value: Value, route: Route, d: int) -> None:
    operand = value.operand
    if (
        operand.layout.dims[d] == route.own.layout.dims[0]
        and operand.stride[d] * operand.layout.shape[d] >= operand.extent
    ):
        value.memory.mark = Mark(route, operand.stride[d], value.memory.writes)


def staying_with_experts(call: Call, how: Plan | Steps | None, run: Run) -> Run:
    if not isinstance(how, Plan) or call.written or call.draws or call.schema.is_view:
        return run
    if is_grouped_product(call.op):
        return _Product(call, how, run)
    is_by_row = is_pointwise(call.op) or call.op in _ALONG_A_DIM + _COPIES or call.schema.name in _GATES
    if not is_by_row or not any(layout.pending for layout in call.layouts):
        return run
    termwise = functools.cache(functools.partial(_termwise, call))

    def staying(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if not any(value.memory.mark for value in operands):
            return run(args, kwargs, operands)
        routed = {k: found for k, value in enumerate(operands) if (found := _route_of(value))}
        routes = {(route.key, d - operands[k].layout.ndim): route for k, (route, d) in routed.items()}
        if len(routes) != 1:
            return run(args, kwargs, operands)
        (((_, d), route),) = routes.items()
        if not (found := termwise(tuple(routed), route.axes, route.own.layout.dims[0], d)):
            return run(args, kwargs, operands)
        planned, row_dims = found
        result = planned(args, kwargs, operands)
        for x, row_dim in zip(results(result), row_dims):
            if call.op not in _ALONG_A_DIM + _COPIES:
                _zero_the_others(x._value, route, row_dim)
            _mark(x._value, route, row_dim)
        return result

    return staying


def _termwise(call: Call, routed: tuple[int, ...], axes: tuple[str, ...], rows: Dim, d: int) -> Any:
    """What runs the op on each rank's term, and the dim of the rows in each result. `d` counts from the end."""
    largest = max(call.layouts[k].numel for k in routed)
    others = [layout for k, layout in enumerate(call.layouts) if k not in routed]
    if any(set(axes) & set(layout.axes) and layout.numel >= largest for layout in others):
        return None  # bringing that to every rank would cost as much as the sum
    along, ndim = call.bound.get("dim"), call.layouts[routed[0]].ndim
    if call.op in _ALONG_A_DIM and (others or d != -ndim):
        return None

    def as_one_term(operand: Operand) -> Operand:
        layout = operand.layout.fetched.without(axes)
        return operand.moved(layout.replace(pending=[mark for mark in layout.pending if mark[0] not in axes]))

    slots = call.schema.operands(call.bound)
    slots = [as_one_term(slot) if isinstance(slot, Operand) else slot for slot in slots]
    with private.no_modes():
        plan, outs = planner.decide(call.op, call.schema.with_operands(call.bound, slots), ())
        if plan is None:  # nothing else is split
            whole = lambda x: Layout.replicated(call.mesh, x.shape, x.dtype)
            outs = meta.shapes(call.schema, call.bound)
            layouts = (slot.layout if isinstance(slot, Operand) else None for slot in slots)
            plan = Plan(tuple(layouts), tuple(map(whole, results(outs))))
    if not isinstance(plan, Plan) or not all(plan.out_layouts):
        return None
    row_dims = [0 if call.op in _ALONG_A_DIM else out.ndim + d for out in plan.out_layouts]
    for out, row_dim in zip(plan.out_layouts, row_dims):
        if out.dims[row_dim] != rows or (along is not None and along % out.ndim == row_dim):
            return None
    ins = tuple(
        _pending(x, axes) if i in (call.present[k] for k in routed) else x for i, x in enumerate(plan.in_layouts)
    )
    plan = dataclasses.replace(plan, in_layouts=ins, out_layouts=tuple(_pending(x, axes) for x in plan.out_layouts))
    return Planned(call, plan, outs), row_dims


def _pending(layout: Layout, axes: tuple[str, ...]) -> Layout:
    return layout.replace(pending=dict(layout.pending) | dict.fromkeys(axes, "sum"))


def _zero_the_others(value: Value, route: Route, d: int) -> None:
    layout, own = value.layout, route.own
    if state.tracer:
        state.tracer.uses(own)
    for coords, shard in zip(layout.mesh.slots(layout.axes), value.shards):
        mine = own.shards[layout.mesh.slot(coords, own.layout.axes)]
        shard.masked_fill_(~mine.view(-1, *[1] * (layout.ndim - 1 - d)), 0)


class _Product:
    """A grouped product whose experts are split. It takes operands that are routed as it is, and routes its result."""

    def __init__(self, call: Call, plan: Plan, run: Run) -> None:
        self.call, self.plan, self.run = call, plan, run
        self.targets = call.targets(plan)
        stacks = [x for x in (*self.targets, *plan.out_layouts) if x.ndim == 3]
        self.experts = stacks[0].dims[0] if stacks and len(self.targets) > 2 else Dim.whole(1)
        first, second = self.targets[:2]
        # For each 2-d operand, the dim that the offsets cut. It is the first in a result.
        self.cut = {0: 1, 1: 0} if first.ndim == second.ndim else {0: 0} if first.ndim == 2 else {1: 1}
        self.cut |= {3: 0} if len(self.targets) == 4 and self.targets[3].ndim == 2 else {}
        self.taking = functools.cache(self._taking)

    def _taking(self, routed: tuple[int, ...]) -> Run:
        ins = list(self.plan.in_layouts)
        for k in routed:
            ins[self.call.present[k]] = _pending(self.targets[k], self.experts.axes)
        with private.no_modes():
            outs = planner.decide(self.call.op, self.call.bound, ())[1]
        return Planned(self.call, dataclasses.replace(self.plan, in_layouts=tuple(ins)), outs)

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if not self.experts.axes:
            return self.run(args, kwargs, operands)
        (k, d), offsets = next(iter(self.cut.items())), operands[2]
        rows = self.targets[k].dims[d]
        key = _identity(offsets), self.experts, rows
        found = {k: _route_of(operands[k]) for k in self.cut}
        routed = {k: pair[0] for k, pair in found.items() if pair and (pair[0].key, pair[1]) == (key, self.cut[k])}
        result = (self.taking(tuple(routed)) if routed else self.run)(args, kwargs, operands)
        for x in results(result):
            if x.ndim == 2 and set(self.experts.axes) <= set(dict(x._value.layout.pending)):
                route = next(iter(routed.values()), None) or Route(key, self._own_rows(offsets, rows), offsets)
                _mark(x._value, route, 0 if 0 in self.cut else 1)
        return result

    def _own_rows(self, offsets: Value, rows: Dim) -> Value:
        layout = _pending(Layout.of(self.call.mesh, [rows], torch.bool), self.experts.axes)
        with on_behalf_of(self.call.op, self.call.layouts):
            (ends,) = aliasing.read(offsets, offsets.layout.whole)
        shards = []
        for coords in layout.mesh.slots(layout.axes):
            (low, high), numbers = self.experts[0].span(coords), positions(rows, coords, ends.device)
            own_rows = numbers >= (ends[low - 1] if low else 0)
            # Rows past the last end go with the last expert, since a later op may give them values.
            is_last = low < high == self.experts.size
            shards.append(own_rows if is_last else own_rows & (numbers < (ends[high - 1] if high else 0)))
        own = Value(Operand(layout, None, ends.device), tuple(shards))
        if state.tracer:
            state.tracer.keeps(own)
        return own


def _identity(offsets: Value) -> tuple[Any, ...]:
    """The same for two values only if they have the same numbers."""
    memory = offsets.memory
    if isinstance(offsets, Plain) and offsets.shards[0].is_inference():  # nobody counts the writes to it
        return (object(),)
    home = private.storage_id(offsets.shards[0]) if not offsets.layout.axes else id(memory)
    return home, memory.writes, offsets.offset, offsets.operand
