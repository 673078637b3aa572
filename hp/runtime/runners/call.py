"""A kind of call: an op, its static arguments, and the layouts of its tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from hp.compat.private import Op
from hp.layout import Home, Layout, Mesh
from hp.layout.spec import common_home
from hp.ops import meta
from hp.ops.factors import Plan
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, Schema
from hp.runtime.value import Value

# What runs a call. It gets the op's own arguments, and a value for each tensor among them.
Run = Callable[[Args, Kwargs, list[Value]], Any]


@dataclasses.dataclass(frozen=True)
class Call:
    schema: Schema
    bound: Kwargs  # the arguments by name, with an Operand for each tensor
    operands: list[Operand]
    present: list[int]  # where those are among the schema's operands, of which some may be numbers or absent

    @staticmethod
    def of(schema: Schema, args: Args, kwargs: Kwargs, values: list[Value]) -> "Call":
        slots = schema.operands(bound := schema.bind(args, kwargs))
        present = [i for i, item in enumerate(slots) if isinstance(item, torch.Tensor)]
        for i, value in zip(present, values):
            slots[i] = value.operand
        return Call(schema, schema.with_operands(bound, slots), [slots[i] for i in present], present)

    @property
    def op(self) -> Op:
        return self.schema.op

    @property
    def mesh(self) -> Mesh:
        return self.layouts[0].mesh

    @cached_property
    def layouts(self) -> list[Layout]:
        return [operand.layout for operand in self.operands]

    @cached_property
    def written(self) -> list[int]:
        """Which of the tensors it writes to."""
        return [self.present.index(i) for i in self.schema.writes(self.bound) if i in self.present]

    @cached_property
    def home(self) -> Home | None:
        """Where it runs if no operand is sent anywhere first."""
        if self.written:
            return self.layouts[self.written[0]].home
        return common_home(layout.home for layout in self.layouts)

    @cached_property
    def positions(self) -> list[int] | None:
        """Where the tensors sit among the arguments, unless one is in a list or a keyword."""
        found = [i for i, name in enumerate(self.schema.positional) if isinstance(self.bound[name], Operand)]
        return found if len(found) == len(self.present) else None

    @cached_property
    def has_gaps(self) -> bool:
        return len(self.present) < len(self.schema.operands(self.bound))

    @cached_property
    def draws(self) -> bool:
        return self.schema.draws(self.bound)

    @property
    def in_shard_map(self) -> bool:
        return any(layout.is_manual for layout in self.layouts)

    @cached_property
    def has_no_shapes(self) -> bool:
        """Whether only the data can tell those of its results."""
        return meta.shapes(self.schema, self.bound) is NotImplemented

    @cached_property
    def manual_axes(self) -> tuple[str, ...]:
        return self.mesh.ordered(axis for layout in self.layouts for axis in layout.manual_axes)

    def targets(self, plan: Plan) -> list[Layout]:
        """Where a plan moves each tensor."""
        return [plan.in_layouts[i] for i in self.present]

    def tensors(self, args: Args, kwargs: Kwargs) -> list[Any]:
        slots = self.schema.operands(self.schema.bind(args, kwargs))
        return [slots[i] for i in self.present]

    def slots(self, args: Args, kwargs: Kwargs, tensors: Sequence[Any]) -> list[Any]:
        """The schema's operands, with other tensors among them."""
        slots = self.schema.operands(self.schema.bind(args, kwargs))
        for i, tensor in zip(self.present, tensors):
            slots[i] = tensor
        return slots

    def again(self, args: Args, kwargs: Kwargs, tensors: Sequence[Any]) -> Any:
        """The op itself, on other tensors."""
        return self.schema.call(self.schema.bind(args, kwargs), self.slots(args, kwargs, tensors))

    def returning(self, args: Args, kwargs: Kwargs, result: Any) -> Any:
        """`result`, but with the caller's own tensor wherever the op returns an argument that it wrote."""
        returned = self.schema.returned
        if not any(returned):
            return result if returned else None
        bound = self.schema.bind(args, kwargs)
        items = [bound[name] if name else result[k] for k, name in enumerate(returned)]
        return items[0] if len(items) == 1 else tuple(items)
