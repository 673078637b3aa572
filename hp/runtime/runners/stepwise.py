"""Carrying out Steps: an op that is run as others."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from hp.compat import private
from hp.layout import Layout, Mesh
from hp.layout.spec import common_home
from hp.ops.factors import Here, Kernel, Steps
from hp.ops.lanes import lanes_of
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, Schema, pack, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of
from hp.runtime.runners.call import Call
from hp.runtime.tensor import ShardedTensor, whole, wrap
from hp.runtime.value import Memory, Plain, Value, blank, is_ghost


class Run:
    """The first argument of Steps; see `hp.ops.factors.Run`."""

    def __init__(self, schema: Schema, bound: Kwargs, mesh: Mesh) -> None:
        self.schema, self.op, self.bound, self.mesh = schema, schema.op, bound, mesh
        self.taken: set[Memory] = set()  # in which no new tensor may be returned

    def value(self, x: torch.Tensor) -> Value:
        return x._value if isinstance(x, ShardedTensor) else Plain(x, self.mesh)

    def layout(self, x: torch.Tensor) -> Layout:
        """Rules know nothing of the axes over which shard_map is manual, nor of homes."""
        return self.value(x).layout.fetched.automatic.at(None)

    def move(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        value = self.value(x)
        if (layout := layout.manual_over(value.layout.manual_axes).at(value.layout.home)) is value.layout:
            return x
        moved = Value(value.operand.moved(layout), aliasing.read(value, layout))
        moved.memory.vary(value.memory.variation)
        self.taken.add(moved.memory)  # it may have the very shards of `x`
        return wrap(moved)

    def local(self, kernel: Kernel, outs: Layout | Sequence[Layout], *operands: Any) -> Any:
        layouts, local = [outs] if isinstance(outs, Layout) else list(outs), list(operands)
        ins = [self.value(x).layout.fetched if isinstance(x, torch.Tensor) else None for x in operands]
        manual = {axis for layout in ins if layout for axis in layout.manual_axes}
        home = common_home(layout.home for layout in ins if layout)
        layouts = [layout.manual_over(manual).at(home) for layout in layouts]
        shards = {i: aliasing.read(self.value(operands[i]), layout) for i, layout in enumerate(ins) if layout}
        if layouts and is_ghost(layouts[0]):
            like = self.value(operands[min(shards)])
            ghosts = [wrap(blank(Operand(layout, None, like.operand.device), like.shards[0])) for layout in layouts]
            return ghosts[0] if isinstance(outs, Layout) else ghosts
        lanes, makers = lanes_of(ins, layouts)
        made = []
        for lane in lanes:
            for i, slot in zip(shards, lane.slots):
                local[i] = shards[i][slot]
            made.append(results(kernel(Here(lane, self.schema, (), self.bound), *local)))
            for layout, shape, shard in zip(layouts, lane.shapes, made[-1], strict=True):
                assert (shard.shape, shard.dtype) == (shape, layout.dtype), (
                    f"{self.op}: {shard.dtype} {shard.shape} is no shard of {layout}"
                )
        new = [
            wrap(Value(Operand(layout, None, made[0][k].device), tuple(made[lane][k].contiguous() for lane in lanes)))
            for k, (layout, lanes) in enumerate(zip(layouts, makers))
        ]
        for x, i in itertools.product(new, shards if manual else ()):
            x._value.memory.vary(self.value(operands[i]).memory.variation)
        return new[0] if isinstance(outs, Layout) else new

    def read(self, x: torch.Tensor) -> Any:
        return x.tolist() if not isinstance(x, ShardedTensor) else whole(x).tolist()

    def call(self, /, *operands: Any, **changes: Any) -> Any:
        return self.schema.call(self.bound, operands, changes)


class Stepwise:
    def __init__(self, call: Call, steps: Steps, outs: Any) -> None:
        self.call, self.steps, self.is_composite = call, steps, private.is_composite(call.op)
        self.wanted = None  # for each result that is a new tensor: the shape, dtype and strides that torch gives it
        if outs is not NotImplemented and not call.schema.is_view and not call.schema.written:
            self.wanted = [isinstance(x, torch.Tensor) and (x.shape, x.dtype, x.stride()) for x in results(outs)]

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        call, schema = self.call, self.call.schema
        slots = schema.operands(bound := schema.bind(args, kwargs))
        if not self.is_composite:  # those may return an argument itself
            for i, value in zip(call.present, operands):
                slots[i] = slots[i] if isinstance(slots[i], ShardedTensor) else wrap(value)
        run = Run(schema, schema.with_operands(bound, slots), call.mesh)
        with on_behalf_of(call.op, call.layouts, inside=True):
            result = self.steps.fn(run, *slots)
            if self.wanted:
                run.taken.update(value.memory for value in operands)
                pairs = zip(results(result), self.wanted, strict=True)
                result = pack(result, (_conformed(run, x, want) for x, want in pairs))
        return call.returning(args, kwargs, result)


def _conformed(run: Run, x: Any, want: Any) -> Any:
    """A result as torch would give it: of its dtype, with its strides, and in no memory that is taken."""
    if not want or x is None:
        return x
    shape, dtype, stride = want
    assert x.shape == shape, f"{run.op} gave shape {x.shape}, not {shape}"
    value = run.value(x if x.dtype == dtype else x.to(dtype))
    turned = any(size > 1 and a != b for size, a, b in zip(shape, value.operand.stride, stride))
    if turned or value.memory.link or value.layout.owners or value.memory in run.taken:
        new = blank(Operand(value.layout.fetched, stride, value.operand.device), value.shards[0])
        return wrap(aliasing.fill(new, aliasing.read(value, new.layout)))
    new = Value(Operand(value.layout, stride, value.operand.device), value.shards)
    if done := value.known():
        new.remember(done)
    run.taken.add(value.memory)
    return wrap(new)
