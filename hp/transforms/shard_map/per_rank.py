"""Values inside `shard_map`. Each has its local shape and a shard for every rank, and ops run on them with no rule."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hp.errors import ShardingError, user_line
from hp.layout import Layout, Mesh
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of
from hp.runtime.runners.call import Call
from hp.runtime.tensor import wrap_signed
from hp.runtime.value import Value, Variation, View


@functools.lru_cache(maxsize=4096)
def _layout(mesh: Mesh, axes: tuple[str, ...], shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout.replicated(mesh, shape, dtype).manual_over(axes)


def make(mesh: Mesh, axes: tuple[str, ...], shards: Sequence[torch.Tensor], variation: Variation) -> Value:
    """A value that is whole, from a shard for each index along the manual `axes`."""
    first = shards[0]
    operand = Operand(_layout(mesh, axes, tuple(first.shape), first.dtype), first.stride(), first.device)
    value = Value(operand, tuple(shards))
    value.memory.vary(variation)
    return value


def for_each_rank(layout: Layout, shards: Sequence[torch.Tensor], axes: Sequence[str]) -> list[torch.Tensor]:
    """A shard for each index along `axes`. Replicas get memory of their own: a later write may make them differ."""
    slots = [layout.mesh.slot(coords, layout.axes) for coords in layout.mesh.slots(axes)]
    return [shards[slot] if slots.index(slot) == rank else shards[slot].clone() for rank, slot in enumerate(slots)]


def check_operands(call: Call) -> None:
    if stray := next((x for x in call.layouts if set(x.automatic.axes) & set(call.manual_axes)), None):
        raise ShardingError(
            f"{call.op} mixes {stray} with a value of shard_map ({user_line()}). Pass it as an argument."
        )


def _reads_data(call: Call) -> bool:
    tags = call.op.tags
    sized_by_data = torch.Tag.dynamic_output_shape in tags and call.has_no_shapes
    return sized_by_data or torch.Tag.data_dependent_output in tags


def checked_variation(call: Call, operands: list[Value]) -> Variation:
    """That of the op's results."""
    sources = operands[:1] if call.schema.is_view else operands
    variation = functools.reduce(Variation.union, (value.memory.variation for value in sources))
    if variation.differs and _reads_data(call):
        variation.check_readable(call.mesh, f"{call.op}")
    return variation


class PerRank:
    """The op itself on each rank's shards. Its results vary along every axis that an operand does."""

    def __init__(self, call: Call) -> None:
        self.call = call
        # An op that writes to a tensor from outside runs once for each of that tensor's own shards.
        self.axes = min((call.layouts[k].manual_axes for k in call.written), key=len, default=call.manual_axes)
        self.lanes = [dict.fromkeys(call.manual_axes, 0) | coords for coords in call.mesh.slots(self.axes)]
        self.slots = [[call.mesh.slot(coords, layout.axes) for layout in call.layouts] for coords in self.lanes]

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        call, variation = self.call, checked_variation(self.call, operands)
        if differs := call.mesh.ordered(variation.differs - set(self.axes)):
            raise ShardingError(
                f"{user_line()} writes a value that varies along {differs} to a tensor "
                "from outside shard_map. Return the value, or make the tensor inside the function."
            )
        for value in operands:
            if value.memory.link:
                with on_behalf_of(call.op, call.layouts):
                    aliasing.refresh(value)

        def run(lane: int, scratch: bool = False) -> Any:
            shards = [value.shards[slot] for value, slot in zip(operands, self.slots[lane])]
            for k in call.written if scratch else ():
                shards[k] = shards[k].clone()
            return call.again(args, kwargs, shards)

        made = (
            self.draw(run, variation, kwargs.get("generator")) if call.draws else list(map(run, range(len(self.lanes))))
        )
        for value in (operands[k] for k in call.written):
            if value.shards[0].shape != value.layout.shape:
                raise ShardingError(f"{call.op} resizes its `out` inside shard_map ({user_line()}). Use its result.")
            value.memory.vary(variation)
            aliasing.wrote(value)
        outs = (self.wrapped(shards, variation, operands[0]) for shards in zip(*map(results, made)))
        return call.returning(args, kwargs, None if all(call.schema.returned) else pack(made[0], outs))

    def draw(self, run: Any, variation: Variation, generator: Any) -> list[Any]:
        """Ranks whose operands differ draw one after another, and the others draw alike, on either back end."""
        mesh, made = self.call.mesh, {}
        generator = generator or (
            torch.cuda.default_generators[mesh.device.index] if mesh.device.type == "cuda" else torch.default_generator
        )
        for turn in mesh.coords(mesh.ordered(variation.differs)):
            mine = [rank for rank, coords in enumerate(self.lanes) if turn.items() <= coords.items()]
            before = generator.get_state()
            for rank in mine:
                generator.set_state(before)
                made[rank] = run(rank)
            if not mine:
                run(0, scratch=True)
        return [made[rank] for rank in sorted(made)]

    def wrapped(self, shards: Sequence[Any], variation: Variation, base: Value) -> Any:
        if not isinstance(shards[0], torch.Tensor):
            return shards[0]
        value = make(self.call.mesh, self.axes, shards, variation)
        return wrap_signed(View(value.operand, value.shards, 0, base.memory) if self.call.schema.is_view else value)
