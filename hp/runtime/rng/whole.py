"""Random numbers that ignore the layout."""

from typing import Any

import torch

from hp.layout import boxes
from hp.ops.schema import Args, Kwargs, results
from hp.runtime.rng import counter
from hp.runtime.shards import Shards, put, take


def _put_strided(whole: torch.Tensor, box: boxes.Box, shard: torch.Tensor) -> None:
    """`put`, into a tensor that may be expanded."""
    for d, step in enumerate(whole.stride()):
        if step == 0 and shard.numel():
            whole, shard, box = whole.narrow(d, 0, 1), shard.narrow(d, 0, 1), (*box[:d], ((0, 1),), *box[d + 1 :])
    put(whole, box, shard)


def draw(call: Any, args: Args, kwargs: Kwargs, shards: list[Shards]) -> list[Any]:
    """Each lane's results of a random op. `call` is its `Planned`."""
    if call.targets[0].mesh.rng == "sharded":
        return counter.draw(call, args, kwargs, shards)
    # Draw all that plain torch would, on operands of the whole shape in which other ranks' parts are ones.
    # They have plain torch's strides too, which decide the order of the draws and even the algorithm.
    schema = call.schema
    bound = schema.bind(args, kwargs)
    slots = schema.operands(bound)
    busy = [lane for lane in call.lanes if not lane.idle]
    for k, (i, layout) in enumerate(zip(call.present, call.targets)):
        slots[i] = shards[k][0].new_empty_strided(layout.shape, slots[i].stride())
        if k not in call.written:
            slots[i].fill_(1)
            for lane in busy:
                _put_strided(slots[i], boxes.box(layout, lane.coords), shards[k][lane.slots[k]])
    whole_args, whole_kwargs = schema.unbind(schema.with_operands(bound, slots))
    outs = results(schema.op(*whole_args, **whole_kwargs))
    if call.written:
        for lane in busy:
            shards[0][lane.slots[0]].copy_(take(outs[0], boxes.box(call.targets[0], lane.coords)))
        return []
    return [
        [take(out, boxes.box(layout, lane.coords)).clone() for out, layout in zip(outs, lane.outs)]
        for lane in call.lanes
    ]
