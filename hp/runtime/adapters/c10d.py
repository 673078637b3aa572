"""torch.distributed's own collectives, called on sharded tensors.

A sharded tensor stands for one global value, the same on every rank. So a collective runs on that value, as it would
on a plain tensor that every rank holds. One that would leave each rank something else in a sharded tensor is refused.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from hp.errors import ShardingError
from hp.ops.schema import Args, Kwargs, Schema, pack, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of, state
from hp.runtime.tensor import ShardedTensor
from hp.runtime.value import Plain, count_write

NAMESPACES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
# These write to their first argument, the same on every rank. The value says whether they read it as well.
_WRITERS = {
    "c10d::allreduce_": True,
    "c10d::allreduce_coalesced_": True,
    "c10d::broadcast_": True,
    "c10d::allgather_": False,
    "c10d::_allgather_base_": False,
    "c10d::allgather_coalesced_": False,
    "c10d::allgather_into_tensor_coalesced_": False,
}
# The functional collectives that write nothing, and that every rank calls alike.
_FUNCTIONAL = {
    "all_reduce",
    "all_reduce_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "all_to_all_single",
    "broadcast",
    "wait_tensor",
}
_USE_PLAIN = (
    "hp.reshard changes a layout, and hp.shard_map runs code for each rank. "
    "For this call, take a plain tensor from hp.gather(x) or hp.local_shards(x), on every rank."
)


def run(schema: Schema, args: Args, kwargs: Kwargs) -> Any:
    bound = schema.bind(args, kwargs)
    layouts = [x._value.layout for x in _sharded(bound)]
    if any(layout.is_manual for layout in layouts):
        _refuse(schema, bound, "inside hp.shard_map. Use hp.psum, hp.all_gather and their kin there.")
    if state.tracer:
        state.tracer.policy.cannot_replay("calls torch.distributed")
    with on_behalf_of(schema.op, layouts):
        if schema.op.name() in _WRITERS:
            return _write(schema, bound)
        if schema.op.namespace != "c10d" and schema.name in _FUNCTIONAL:
            return _compute(schema, bound)
    _refuse(schema, bound, f"which is one value for all ranks, not one for each. {_USE_PLAIN}")


def _sharded(bound: Kwargs) -> list[ShardedTensor]:
    return [x for x in results(list(bound.values())) if isinstance(x, ShardedTensor)]


def _refuse(schema: Schema, bound: Kwargs, reason: str) -> NoReturn:
    raise ShardingError(
        f"torch.distributed's {schema.name.strip('_')} "
        f"can't take the sharded tensor {_sharded(bound)[0]._value.layout}, {reason}"
    )


def _replaced(argument: Any, fn: Callable[[ShardedTensor], torch.Tensor]) -> Any:
    return pack(argument, (fn(x) if isinstance(x, ShardedTensor) else x for x in results(argument)))


def _whole(x: ShardedTensor) -> torch.Tensor:
    return aliasing.copy(x._value, x._value.layout.whole).shards[0].contiguous()


def _blank(x: ShardedTensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _write(schema: Schema, bound: Kwargs) -> Any:
    """Run on whole tensors, wait, and write back. The caller gets work that has finished."""
    if dist.ProcessGroup.unbox(bound["process_group"]).size() != dist.get_world_size():
        _refuse(schema, bound, f"over a group that has only some of the ranks. {_USE_PLAIN}")
    written, *others = schema.names
    plain = {written: _replaced(bound[written], _whole if _WRITERS[schema.op.name()] else _blank)}
    plain |= {name: _replaced(bound[name], _whole) for name in others}
    plain["async_op"] = True  # otherwise NCCL returns no work
    result = schema.op(*plain.values())
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    for x, new in zip(results(bound[written]), results(plain[written])):
        if isinstance(x, ShardedTensor):
            aliasing.refresh(x._value)
            aliasing.write(x._value, Plain(new, x._value.layout.mesh))
        else:
            count_write(x)
    return (bound[written], work) if isinstance(result, tuple) else work


def _compute(schema: Schema, bound: Kwargs) -> Any:
    """The result is plain, so it may differ between ranks."""
    if any(x.requires_grad for x in _sharded(bound)):
        _refuse(schema, bound, "which requires grad: each rank could get another gradient for it. Pass x.detach().")
    return schema.op(*(_replaced(argument, _whole) for argument in bound.values()))
