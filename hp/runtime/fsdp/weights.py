"""Following a parameter through the ops between it and its gather, such as `weight.to(torch.bfloat16).t()`."""

import functools
from typing import Any

import torch

from hp.compat import private
from hp.ops.factors import Plan, Steps
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, results
from hp.runtime.fsdp.gathers import Weight
from hp.runtime.runners.call import Call, Run
from hp.runtime.runners.views import view_again
from hp.runtime.value import Value

_CAST = torch.ops.aten._to_copy.default
_LONGEST = 8  # recipe. Each of its ops runs again, on the whole weight


def following_weights(call: Call, how: Plan | Steps | None, run: Run) -> Run:
    """The result of a view or a pointwise op on a weight alone is a weight too."""
    op, layouts = call.op, call.layouts
    commutes = call.schema.is_view or op is _CAST or torch.Tag.pointwise in op.tags
    if not commutes or call.positions != [0] or call.written or call.draws or not layouts[0].split_axes:
        return run
    if not isinstance(how, Plan) or call.targets(how) != layouts or call.bound.get("device"):
        return run
    source, target = layouts[0].dtype, how.out_layouts[0].dtype if how.out_layouts else None
    narrows = op is _CAST and target is not None and target.is_floating_point and target.itemsize < source.itemsize
    on_shards = not how.kernel and len(how.out_layouts) == 1 and not source.is_complex

    def following(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        result, value = run(args, kwargs, operands), operands[0]
        if not (weight := value.weight) or not weight.holds_for(value) or len(weight.recipe) == _LONGEST:
            return result
        model, layer, member, parameter, dtype, recipe, was_derived = weight
        for k, x in enumerate(results(result)):
            made, again = x._value, functools.partial(_dispatched, op, args[1:], kwargs, k)
            if on_shards:
                again = functools.partial(_on_shards, private.fast(op), args[1:], kwargs, made.operand)
            writes = parameter().memory.writes, made.memory.writes
            if narrows and target and not was_derived:
                made.weight = Weight(model, layer, member, parameter, target, (), writes)
            else:
                made.weight = Weight(model, layer, member, parameter, dtype, (*recipe, again), writes)
        return result

    return following


def _dispatched(op: Any, rest: Args, kwargs: Kwargs, k: int, gathered: Value, axes: tuple[str, ...]) -> Value:
    return view_again(op, rest, kwargs, k, gathered)


def _on_shards(op: Any, rest: Args, kwargs: Kwargs, made: Operand, gathered: Value, axes: tuple[str, ...]) -> Value:
    """The quick way, for an op whose arguments don't depend on a shard's size."""
    return Value(_whole_along(made, axes), tuple([op(shard, *rest, **kwargs) for shard in gathered.shards]))


@functools.lru_cache(maxsize=1024)
def _whole_along(operand: Operand, axes: tuple[str, ...]) -> Operand:
    return operand.moved(operand.layout.without(axes))
