"""Values inside `shard_map`. Each has its local shape and a shard for every rank, and ops run on them with no rule."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout import Layout, Mesh
from hp.layout.layout import VARYING
from hp.ops import meta
from hp.ops.meta import Operand
from hp.ops.schema import Args, Kwargs, Schema, pack, results
from hp.runtime.runners.planned import call_again, own_arguments
from hp.runtime.tensor import wrap
from hp.runtime.value import Plain, Value, Variation


@functools.lru_cache(maxsize=4096)
def per_rank(mesh: Mesh, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout.replicated(mesh, shape, dtype).replace(pending=dict.fromkeys(mesh.axis_names, VARYING))


def make(mesh: Mesh, shards: Sequence[torch.Tensor], variation: Variation) -> Value:
    first = shards[0]
    value = Value(Operand(per_rank(mesh, tuple(first.shape), first.dtype), first.stride(), first.device), tuple(shards))
    value.variation = variation
    return value


def for_each_rank(layout: Layout, shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Give replicas memory of their own: a later write may make them differ."""
    slots = [layout.mesh.slot(coords, layout.axes) for coords in layout.mesh.local_coords]
    return [shards[slot] if slots.index(slot) == rank else shards[slot].clone() for rank, slot in enumerate(slots)]


class PerRank:
    """The op itself on each rank's shards. Its results vary along every axis that an operand does."""

    def __init__(self, schema: Schema, bound: Kwargs, layouts: list[Layout]) -> None:
        self.schema, self.mesh = schema, layouts[0].mesh
        if stray := next((layout for layout in layouts if layout.axes and not layout.is_manual), None):
            raise ShardingError(
                f"{schema.op} mixes {stray} with a value of shard_map ({user_line()}). Pass it as an argument."
            )
        self.present = [i for i, item in enumerate(schema.operands(bound)) if isinstance(item, Operand)]
        self.written = [self.present.index(i) for i in schema.writes(bound) if i in self.present]
        tags = schema.op.tags
        self.random = schema.draws(bound)
        sized_by_data = torch.Tag.dynamic_output_shape in tags and meta.shapes(schema, bound) is NotImplemented
        self.reads = sized_by_data or torch.Tag.data_dependent_output in tags

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        schema, mesh = self.schema, self.mesh
        sources = operands[:1] if schema.is_view else operands
        variation = functools.reduce(Variation.union, ((value.root or value).variation for value in sources))
        if self.reads:
            variation.check_readable(mesh, f"{schema.op}")
        slots = schema.operands(schema.bind(args, kwargs))
        if any(not operands[k].layout.is_manual for k in self.written):
            if variation.differs:
                raise ShardingError(
                    f"{user_line()} writes a value that varies along {mesh.ordered(variation.differs)} to a tensor "
                    "from outside "
                    "shard_map. Return the value, or make the tensor inside the function."
                )
            operands = [value if not value.layout.is_manual else Plain(value.shards[0], mesh) for value in operands]

        def run(rank: int, scratch: bool = False) -> Any:
            for k, (i, value) in enumerate(zip(self.present, operands)):
                shard = value.shards[rank if value.layout.is_manual else 0]
                slots[i] = shard.clone() if scratch and k in self.written else shard
            return call_again(schema, args, kwargs, slots, {})

        ranks = range(len(max((value.shards for value in operands), key=len)))
        made = (
            self.draw(run, variation, kwargs.get("generator"))
            if self.random and len(ranks) == len(mesh.local_coords)
            else list(map(run, ranks))
        )
        for k in self.written:
            root = operands[k].root or operands[k]
            root.variation, root.writes = variation, root.writes + 1
            if operands[k].shards[0].shape != operands[k].layout.shape:
                raise ShardingError(
                    f"{schema.op} resizes its `out` inside shard_map ({user_line()}). Use the op's result."
                )
        outs = (self.wrapped(shards, variation, operands[0]) for shards in zip(*map(results, made)))
        return own_arguments(schema, args, kwargs, None if all(schema.returned) else pack(made[0], outs))

    def draw(self, run: Any, variation: Variation, generator: Any) -> list[Any]:
        """Ranks whose operands differ draw one after another, and the others draw alike, on either back end."""
        mesh, made = self.mesh, {}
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
        value = make(self.mesh, shards, variation)
        value.root = (base.root or base) if self.schema.is_view else None
        x = wrap(value)
        private.set_conj(x, shards[0].is_conj())
        private.set_neg(x, shards[0].is_neg())
        return x
