"""The policy of `infer` and `explain`: make up the numbers that Python reads from tensors, such as counts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hp import trees
from hp.compat import patches, private
from hp.errors import ShardingError
from hp.graph.tracer import Tracer
from hp.layout import Layout
from hp.ops import planner
from hp.ops.schema import schema_of
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of, state
from hp.runtime.rng.generators import undrawn
from hp.runtime.tensor import ShardedTensor
from hp.runtime.tracing import Policy
from hp.transforms.meta_device import OnMeshDevice


class Guessing(Policy):
    name = "hp.infer"
    sees_all_stages = True

    def __init__(self, number: int) -> None:
        self.number, self.guessed = number, False
        self.tracer = Tracer(self)
        self.meta = OnMeshDevice(self.tracer)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self.tracer.active(), state.set(allowed=None), undrawn(), patches.constants_on_cpu(), self.meta:
            yield

    def device_for(self, device: torch.device) -> torch.device:
        return self.meta.device if device.type == "meta" else device

    def check(self, op: Any, args: Any, kwargs: Any) -> None:
        """On replicated operands no rule is needed, and a real kernel would refuse bad calls. Here a rule must."""
        schema = schema_of(op)
        tensors = trees.tensors(slots := schema.operands(bound := schema.bind(args, kwargs)))
        if tensors and all(isinstance(x, ShardedTensor) and not x._value.layout.axes for x in tensors):
            for x in tensors:
                self.tracer.stand_ins.adopt(x)  # a meta tensor's stand-in is on the same device as the others
            planner.check(op, schema.with_operands(bound, trees.map_tensors(lambda x: x._value.operand, slots)))

    def guess(self, x: torch.Tensor) -> torch.Tensor:
        is_assertion = x.dtype == torch.bool and private.is_asserting()  # which is taken as passed
        if x.dtype == torch.bool and not is_assertion:
            raise self.needs_data("branches on a tensor's value")
        if isinstance(x, ShardedTensor):
            with private.below_autograd(), on_behalf_of("aten._local_scalar_dense.default", asked=True):
                aliasing.read(self.tracer.value_of(x), x._value.layout.whole)
        self.guessed |= not is_assertion
        with private.no_modes(), private.below_autograd():
            return torch.full(x.shape, self.number, dtype=x.dtype)

    def without_data(self, op: Any, args: Any) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default:
            return self.guess(args[0]).item()
        if torch.Tag.dynamic_output_shape not in op.tags or any(x.numel() > 1 << 22 for x in trees.tensors(args)):
            return super().without_data(op, args)
        # Made-up data with `number` different values, of which one is zero.
        self.guessed = True
        with private.no_modes(), private.below_autograd():
            data = trees.map_tensors(
                lambda x: torch.arange(x.numel()).clamp(max=self.number).view(x.shape).to(x.dtype) * (self.number > 2),
                args,
            )
            return trees.map_tensors(self.tracer.stand_ins.fake, op(*data))

    def with_blanks(self, tree: Any) -> Any:
        """`tree`, with a tensor for each layout."""

        def one(leaf: Any) -> Any:
            if isinstance(leaf, Layout) and None in leaf.shape:
                raise ShardingError(f"{leaf} has a size that depends on data. Give a layout with the sizes known.")
            return self.tracer.stand_ins.blank(leaf) if isinstance(leaf, Layout) else leaf

        return trees.tree_map(one, tree)
