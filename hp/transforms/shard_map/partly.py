"""Ops inside a `shard_map` that is manual over only some axes. Over the others, a value is split as any tensor is.

The op's rule sees the layouts without the manual axes, and those are then put back in its plan. So each rank runs the
kernel on its own data, and moves stay among the ranks that have the same index along the manual axes.
"""

import dataclasses
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.ops import homes
from hp.ops.factors import Plan, Steps
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of, state
from hp.runtime.record import note_fallback
from hp.runtime.runners.call import Call, Run
from hp.runtime.runners.planned import Planned
from hp.runtime.runners.stepwise import Stepwise
from hp.runtime.runners.views import Viewing
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value, blank
from hp.transforms.shard_map.per_rank import PerRank, check_operands, checked_variation

_FILL_BY_DRAWING = ("bernoulli_", "uniform_", "normal_")  # they don't read the tensor that they write to


def runner(call: Call) -> Run:
    """For any call that has a value of shard_map."""
    check_operands(call)
    if not any(layout.automatic.axes or layout.home for layout in call.layouts):
        return PerRank(call)
    axes = call.manual_axes
    if any(call.layouts[k].manual_axes != axes for k in call.written):
        raise ShardingError(
            f"{user_line()} writes a value of shard_map to a split tensor from outside. Return the value, or make the "
            "tensor inside the function."
        )
    if call.op is torch.ops.aten.as_strided.default:
        raise ShardingError(f"as_strided needs {call.layouts[0]} whole ({user_line()}). Call hp.reshard(x, P()) first.")
    slots = [
        Operand(slot.layout.automatic, slot.stride, slot.device) if isinstance(slot, Operand) else slot
        for slot in call.schema.operands(call.bound)
    ]
    with private.no_modes():
        how, outs = homes.decide(call.op, call.schema.with_operands(call.bound, slots), (), call.home)
    if isinstance(how, Steps):
        return _varying(call, Stepwise(call, how, outs))
    if how is None or call.draws:
        return _Gathering(call, is_fallback=how is None)
    marks = dict(zip(call.present, (layout.manual_axes for layout in call.layouts)))
    ins = tuple(layout and layout.manual_over(marks[i]) for i, layout in enumerate(how.in_layouts))
    plan: Plan = dataclasses.replace(
        how, in_layouts=ins, out_layouts=tuple(x and x.manual_over(axes) for x in how.out_layouts)
    )
    return _varying(call, (Viewing if call.schema.is_view else Planned)(call, plan, outs))


def _varying(call: Call, run: Run) -> Run:
    """Its results, and what it writes to, vary along every axis that an operand does."""

    def varying(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        variation = checked_variation(call, operands)
        result = run(args, kwargs, operands)
        for k in call.written:
            operands[k].memory.vary(variation)
        if call.schema.is_view or any(call.schema.returned):
            return result

        def finished(x: Any) -> Any:
            if isinstance(x, ShardedTensor):
                if x._value.layout.manual_axes != call.manual_axes:  # as where steps made it of other operands alone
                    x = wrap(aliasing.copy(x._value, x._value.layout.automatic.manual_over(call.manual_axes)))
                x._value.memory.vary(variation)
            return x

        return pack(result, map(finished, results(result))) if call.schema.returned else result

    return varying


class _Gathering:
    """The op itself on whole operands: the fallback, and draws, which each rank takes whole in any case."""

    def __init__(self, call: Call, is_fallback: bool) -> None:
        self.call, self.is_fallback = call, is_fallback and any(layout.split_axes for layout in call.layouts)
        self.targets = [layout.whole.manual_over(layout.manual_axes) for layout in call.layouts]
        self.like = {x.shape: x.reduced.manual_over(call.manual_axes) for x in reversed(call.layouts) if x.split_axes}
        self.unread = 0 if call.schema.reads_only_shape or call.schema.name in _FILL_BY_DRAWING else None

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        call = self.call
        if self.is_fallback:
            note_fallback(call.op, call.layouts)
        with on_behalf_of(call.op, call.layouts, asked=state.asked or self.is_fallback):
            copies = [self.whole(k, value) for k, value in enumerate(operands)]
            result = call.again(args, kwargs, list(map(wrap, copies)))
            for k in call.written:
                operands[k].memory.vary(copies[k].memory.variation)
            aliasing.write_back(operands, copies, call.written)
            made = None if all(call.schema.returned) else pack(result, map(self.split_again, results(result)))
        return call.returning(args, kwargs, made)

    def whole(self, k: int, value: Value) -> Value:
        if value.layout is self.targets[k]:
            return value
        if k == self.unread:
            new = blank(value.operand.moved(self.targets[k]), value.shards[0])
        else:
            new = aliasing.copy(value, self.targets[k])
        new.memory.vary(value.memory.variation)
        return new

    def split_again(self, x: Any) -> Any:
        if not isinstance(x, ShardedTensor) or not (like := self.like.get(x.shape)):
            return x
        new = aliasing.copy(x._value, like.replace(dtype=x.dtype))
        new.memory.vary(x._value.memory.variation)
        return wrap(new)
