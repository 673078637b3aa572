"""Results that are pending, or that stay with an owner: who shares their one reduction, and when it can't wait."""

import functools
from typing import Any

from hp.ops.factors import Plan, Steps
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of, state
from hp.runtime.runners.call import Call, Run
from hp.runtime.runners.views import view_again
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value, View


def passing_on(call: Call, how: Plan | Steps | None, run: Run) -> Run:
    """Where a pending reduction passes through an op, the result shares the operand's one collective.

    A view shares its operand's sends to other homes likewise.
    """
    if not isinstance(how, Plan):
        return run
    shares_a_send = call.home and call.schema.is_view
    if not shares_a_send and not any(out and out is not out.reduced for out in how.out_layouts):
        return run
    targets = call.targets(how)
    passed = [k for k, (old, new) in enumerate(zip(call.layouts, targets)) if old is new and old is not old.reduced]

    def viewing(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        result, parent = run(args, kwargs, operands), operands[0]
        for k, view in enumerate(results(result)):
            if view._value.memory is parent.memory:
                view._value.origin = parent, functools.partial(view_again, call.op, args[1:], kwargs, k)
        return result

    def computing(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        known = {k: done for k in passed if (done := operands[k].known()) and done.layout is call.layouts[k].reduced}
        result = run(args, kwargs, operands)
        if len(known) == len(passed) and isinstance(result, ShardedTensor):
            if not (call.written and any(value.memory.link for value in operands)):  # it would read what it wrote
                result._value.remember(_on_reduced(call, args, kwargs, known))
        return result

    if shares_a_send or (passed and call.schema.is_view):
        return viewing
    return computing if passed and targets == call.layouts and not call.draws else run


def _on_reduced(call: Call, args: Args, kwargs: Kwargs, known: dict[int, Value]) -> Value:
    """The op again, on operands that have been reduced already. It sends nothing."""
    tensors = call.tensors(args, kwargs)
    for k, done in known.items():
        tensors[k] = wrap(aliasing.copy(done, done.layout) if call.written else done)
    with on_behalf_of(call.op, call.layouts, inside=True):
        return call.again(args, kwargs, tensors)._value


def settling_scalars(call: Call, how: Plan | Steps | None, run: Run) -> Run:
    """Outside a transform a 0-d tensor is reduced at once, so that one rank alone may read it."""
    makes_one = isinstance(how, Plan) and any(out and out.pending and not out.dims for out in how.out_layouts)
    if call.schema.written or not (makes_one or isinstance(how, Steps)):
        return run

    def settling(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        result = run(args, kwargs, operands)
        if state.inside:
            return result
        with on_behalf_of(call.op, call.layouts):
            return pack(result, map(_settled, results(result)))

    return settling


def _settled(x: Any) -> Any:
    if not isinstance(x, ShardedTensor) or x._value.layout.dims or not x._value.layout.pending:
        return x
    value, layout = x._value, x._value.layout.reduced
    if not isinstance(value, View):
        return wrap(Value(value.operand.moved(layout), aliasing.read(value, layout)))
    aliasing.refresh(view := aliasing.mirror(value, layout))
    return wrap(view)
