"""The one quick path: for a call that moves nothing and has one shard of each tensor, as most have on a real rank."""

from collections.abc import Callable
from typing import Any

from hp.ops.schema import Args, Kwargs
from hp.runtime.runners.call import Call, Run
from hp.runtime.value import Value

Finish = Callable[[Any, Args, Kwargs, list[Value]], Any]  # from the kernel's result, and the call, to the op's result


def quick_path(call: Call, kernel: Callable[..., Any], finish: Finish, usual: Run) -> Run:
    """`kernel` takes the op's own arguments, with shards for tensors. What is unusual goes the `usual` way."""
    positions = list(enumerate(call.positions or []))
    refusal = RuntimeError if call.schema.is_view else ()  # a shard's strides may not allow the view

    def run(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        local = list(args)
        for k, position in positions:
            value = operands[k]
            if value.memory.link:  # a mirror may be stale
                return usual(args, kwargs, operands)
            local[position] = value.shards[0]
        try:
            shard = kernel(*local, **kwargs)
        except refusal:
            return usual(args, kwargs, operands)
        return finish(shard, args, kwargs, operands)

    return run


def writes_to_self(call: Call) -> bool:
    return call.written == [0] and call.schema.returned == ["self"]


def finish_write(shard: Any, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
    operands[0].memory.writes += 1
    return args[0]
