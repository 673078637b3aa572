"""Values inside `shard_map`. Each has its local shape and a shard for every rank, and ops run on them with no rule."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hp.errors import ShardingError, user_line
from hp.layout import Layout, Mesh
from hp.layout.layout import VARYING
from hp.ops import meta
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, pack, results
from hp.runtime.runners.call import Call
from hp.runtime.tensor import wrap_signed
from hp.runtime.value import Plain, Value, Variation, View


@functools.lru_cache(maxsize=4096)
def _layout(mesh: Mesh, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout.replicated(mesh, shape, dtype).replace(pending=dict.fromkeys(mesh.axis_names, VARYING))


def make(mesh: Mesh, shards: Sequence[torch.Tensor], variation: Variation) -> Value:
    first = shards[0]
    value = Value(Operand(_layout(mesh, tuple(first.shape), first.dtype), first.stride(), first.device), tuple(shards))
    value.memory.variation = variation
    return value


def for_each_rank(layout: Layout, shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Give replicas memory of their own: a later write may make them differ."""
    slots = [layout.mesh.slot(coords, layout.axes) for coords in layout.mesh.local_coords]
    return [shards[slot] if slots.index(slot) == rank else shards[slot].clone() for rank, slot in enumerate(slots)]


class PerRank:
    """The op itself on each rank's shards. Its results vary along every axis that an operand does."""

    def __init__(self, call: Call) -> None:
        if stray := next((layout for layout in call.layouts if layout.axes and not layout.is_manual), None):
            raise ShardingError(
                f"{call.op} mixes {stray} with a value of shard_map ({user_line()}). Pass it as an argument."
            )
        tags = call.op.tags
        sized_by_data = (
            torch.Tag.dynamic_output_shape in tags and meta.shapes(call.schema, call.bound) is NotImplemented
        )
        self.call, self.reads_data = call, sized_by_data or torch.Tag.data_dependent_output in tags

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        call, mesh = self.call, self.call.mesh
        sources = operands[:1] if call.schema.is_view else operands
        variation = functools.reduce(Variation.union, (value.memory.variation for value in sources))
        if self.reads_data:
            variation.check_readable(mesh, f"{call.op}")
        if any(not operands[k].layout.is_manual for k in call.written):
            if variation.differs:
                raise ShardingError(
                    f"{user_line()} writes a value that varies along {mesh.ordered(variation.differs)} to a tensor "
                    "from outside shard_map. Return the value, or make the tensor inside the function."
                )
            operands = [value if not value.layout.is_manual else Plain(value.shards[0], mesh) for value in operands]

        def run(rank: int, scratch: bool = False) -> Any:
            shards = [value.shards[rank if value.layout.is_manual else 0] for value in operands]
            for k in call.written if scratch else ():
                shards[k] = shards[k].clone()
            return call.again(args, kwargs, shards)

        ranks = range(max(len(value.shards) for value in operands))
        if call.draws and len(ranks) == len(mesh.local_coords):
            made = self.draw(run, variation, kwargs.get("generator"))
        else:
            made = list(map(run, ranks))
        for value in (operands[k] for k in call.written):
            value.memory.variation = variation
            value.memory.writes += 1
            if value.shards[0].shape != value.layout.shape:
                raise ShardingError(f"{call.op} resizes its `out` inside shard_map ({user_line()}). Use its result.")
        outs = (self.wrapped(shards, variation, operands[0]) for shards in zip(*map(results, made)))
        return call.returning(args, kwargs, None if all(call.schema.returned) else pack(made[0], outs))

    def draw(self, run: Any, variation: Variation, generator: Any) -> list[Any]:
        """Ranks whose operands differ draw one after another, and the others draw alike, on either back end."""
        mesh, made = self.call.mesh, {}
        generator = generator or (
            torch.cuda.default_generators[mesh.device.index] if mesh.device.type == "cuda" else torch.default_generator
        )
        for turn in mesh.coords(mesh.ordered(variation.differs)):
            mine = [rank for rank, coords in enumerate(mesh.local_coords) if turn.items() <= coords.items()]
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
        value = make(self.call.mesh, shards, variation)
        return wrap_signed(View(value.operand, value.shards, 0, base.memory) if self.call.schema.is_view else value)
