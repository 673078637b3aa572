"""Random numbers that ignore the layout."""

from typing import Any

import torch

from hp.layout import boxes
from hp.ops.schema import Args, Kwargs, results
from hp.runtime import counter_rng
from hp.runtime.pieces import Shards, put, take


def draw(call: Any, args: Args, kwargs: Kwargs, shards: list[Shards]) -> list[Any]:
    """Each lane's results of a random op. `call` is its `Planned`."""
    if call.targets[0].mesh.rng == "sharded" and (made := counter_rng.draw(call, args, kwargs, shards)) is not None:
        return made
    # Draw all that plain torch would, on operands of the whole shape in which other ranks' parts are ones.
    schema = call.schema
    bound = schema.bind(args, kwargs)
    slots = schema.operands(bound)
    for i, layout, mine in zip(call.present, call.targets, shards):
        strides = (
            slots[i].stride() if 0 not in slots[i].stride() else mine[0].new_empty(layout.shape, device="meta").stride()
        )
        slots[i] = mine[0].new_empty_strided(layout.shape, strides).fill_(1)
        for coords, shard in zip(layout.mesh.slots(layout.axes), mine):
            put(slots[i], boxes.box(layout, coords), shard)
    whole_args, whole_kwargs = schema.unbind(schema.with_operands(bound, slots))
    outs = results(schema.op(*whole_args, **whole_kwargs))
    for k in call.written:
        layout = call.targets[k]
        for coords, shard in zip(layout.mesh.slots(layout.axes), shards[k]):
            shard.copy_(take(slots[call.present[k]], boxes.box(layout, coords)))
    if all(schema.returned):
        return []
    return [
        [take(out, boxes.box(layout, lane.coords)).clone() for out, layout in zip(outs, lane.outs)]
        for lane in call.lanes
    ]
