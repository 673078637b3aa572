"""torch's own generators. By default each rank draws from them all that plain torch would, and keeps its part."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hp.compat import private
from hp.layout import boxes
from hp.ops.schema import Args, Kwargs, results
from hp.runtime.shards import Shards, put, take


def defaults() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def get_state(generator: torch.Generator) -> torch.Tensor:
    with private.no_modes():
        return generator.get_state()


def set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    with private.no_modes(), private.no_torch_function_at_all():
        generator.set_state(state)


@contextlib.contextmanager
def undrawn() -> Iterator[None]:
    """Put the generators back after a block."""
    before = {generator: get_state(generator) for generator in defaults()}
    try:
        yield
    finally:
        for generator, state in before.items():
            set_state(generator, state)


def _put_strided(whole: torch.Tensor, box: boxes.Box, shard: torch.Tensor) -> None:
    """`put`, into a tensor that may be expanded."""
    for d, step in enumerate(whole.stride()):
        if step == 0 and shard.numel():
            whole, shard, box = whole.narrow(d, 0, 1), shard.narrow(d, 0, 1), (*box[:d], ((0, 1),), *box[d + 1 :])
    put(whole, box, shard)


def draw(planned: Any, args: Args, kwargs: Kwargs, shards: list[Shards]) -> list[Any]:
    """Each lane's results of a random op. `planned` is its runner."""
    # Draw all that plain torch would, on operands of the whole shape in which other ranks' parts are ones.
    # They have plain torch's strides too, which decide the order of the draws and even the algorithm.
    schema = planned.call.schema
    bound = schema.bind(args, kwargs)
    slots = schema.operands(bound)
    busy = [lane for lane in planned.lanes if not lane.idle and not planned.runs_elsewhere]
    for k, (i, layout) in enumerate(zip(planned.call.present, planned.targets)):
        slots[i] = shards[k][0].new_empty_strided(
            layout.shape, slots[i].stride(), device=planned.call.operands[k].device
        )
        if k not in planned.call.written:
            slots[i].fill_(1)
            for lane in busy:
                _put_strided(slots[i], boxes.box(layout, lane.coords), shards[k][lane.slots[k]])
    outs = results(schema.call(bound, slots))
    if planned.runs_elsewhere:
        return [planned.ghosts(shards[0][0])]
    if planned.call.written:
        for lane in busy:
            shards[0][lane.slots[0]].copy_(take(outs[0], boxes.box(planned.targets[0], lane.coords)))
        return []
    return [
        [take(out, boxes.box(layout, lane.coords)).clone() for out, layout in zip(outs, lane.outs)]
        for lane in planned.lanes
    ]
