"""The quick path: for a call that has one shard of each tensor, as most have on a real rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.ops.schema import Args, Kwargs
from hp.runtime.runners.call import Call, Run
from hp.runtime.shards import Shards
from hp.runtime.value import Value

Finish = Callable[[Any, Args, Kwargs, list[Value]], Any]  # from the kernel's result, and the call, to the op's result


def quick_path(call: Call, kernel: Callable[..., Any], finish: Finish, usual: Run) -> Run:
    """`kernel` takes the op's own arguments, with shards for tensors. What is unusual goes the `usual` way."""
    positions = list(enumerate(call.positions or []))
    is_view = call.schema.is_view
    refusal = (RuntimeError, ValueError) if is_view else ()  # a shard's strides may not allow the view

    def run(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        local = list(args)
        for k, position in positions:
            value = operands[k]
            # A mirror may be stale. A view of an awaited gradient can wait with it.
            if (link := value.memory.link) and not (is_view and link.arrive):
                return usual(args, kwargs, operands)
            local[position] = value.shards[0]
        try:
            shard = kernel(*local, **kwargs)
        except refusal:
            return usual(args, kwargs, operands)
        return finish(shard, args, kwargs, operands)

    return run


def after_moves(call: Call, kernel: Callable[..., Any], finish: Finish, fetch: Callable[..., list[Shards]]) -> Run:
    """For an op that makes a new tensor, and whose operands `fetch` must move first."""
    positions = call.positions or []

    def run(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        local = list(args)
        for position, (shard,) in zip(positions, fetch(operands)):
            local[position] = shard
        return finish(kernel(*local, **kwargs), args, kwargs, operands)

    return run


def on_lists(call: Call, wrappers: Sequence[Callable[[Any], Any]], usual: Run) -> Run:
    """For an op on lists of tensors, such as an optimizer's. It writes to them, or makes a tensor for each wrapper."""
    kernel, written = private.fast(call.op), call.written

    def run(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        shards = [value.shards[0] for value in operands if not value.memory.link]
        if len(shards) < len(operands):
            return usual(args, kwargs, operands)
        local, start = list(args), 0
        for position, item in enumerate(args):
            if isinstance(item, torch.Tensor):
                local[position], start = shards[start], start + 1
            elif type(item) is list and item and isinstance(item[0], torch.Tensor):
                local[position], start = shards[start : start + len(item)], start + len(item)
        made = kernel(*local, **kwargs)
        for k in written:
            operands[k].memory.writes += 1
        return None if written else [wrap(shard) for wrap, shard in zip(wrappers, made)]

    return run


def writes_to_self(call: Call) -> bool:
    return call.written == [0] and call.schema.returned == ["self"]


def finish_write(shard: Any, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
    operands[0].memory.writes += 1
    return args[0]
