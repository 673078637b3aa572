"""Ops that have no Plan: decompositions, runs on whole tensors, and ops that change a tensor's own shape."""

from collections.abc import Sequence
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout, Mesh
from hp.ops.factors import Kernel, Steps
from hp.ops.meta import Operand
from hp.ops.schema import Args, Kwargs, Schema, pack, results
from hp.runtime import value as values
from hp.runtime.context import on_behalf_of
from hp.runtime.record import note_fallback
from hp.runtime.runners.bindings import quickest
from hp.runtime.runners.planned import Here, call_again, in_place, lanes_of, own_arguments, with_shards
from hp.runtime.tensor import ShardedTensor, become, whole, wrap
from hp.runtime.value import Plain, Value


def _tensors(slots: list[Any]) -> list[int]:
    return [i for i, item in enumerate(slots) if isinstance(item, torch.Tensor | Operand)]


class Run:
    """The first argument of Steps; see `hp.ops.factors.Run`."""

    def __init__(self, schema: Schema, bound: Kwargs, mesh: Mesh) -> None:
        self.schema, self.op, self.bound, self.mesh = schema, schema.op, bound, mesh

    def value(self, x: torch.Tensor) -> Value:
        return x._value if isinstance(x, ShardedTensor) else Plain(x, self.mesh)

    def layout(self, x: torch.Tensor) -> Layout:
        return self.value(x).layout.fetched

    def move(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        value = self.value(x)
        if layout is value.layout:
            return x
        new = Value(value.operand.moved(layout), values.read(value, layout))
        new.root = value.root or value  # it may share memory, so it must not be returned as a new tensor
        return wrap(new)

    def local(self, kernel: Kernel, outs: Layout | Sequence[Layout], *operands: Any) -> Any:
        layouts = [outs] if isinstance(outs, Layout) else list(outs)
        present, local = _tensors(list(operands)), list(operands)
        ins = [self.layout(x) if i in present else None for i, x in enumerate(operands)]
        shards = [values.read(self.value(operands[i]), ins[i]) for i in present]  # type: ignore[arg-type]
        lanes, makers = lanes_of(ins, layouts)
        made = []
        for lane in lanes:
            for i, mine, slot in zip(present, shards, lane.slots):
                local[i] = mine[slot]
            made.append(results(kernel(Here(lane, (self.schema, (), self.bound)), *local)))
            for layout, shape, shard in zip(layouts, lane.shapes, made[-1], strict=True):
                assert (shard.shape, shard.dtype) == (shape, layout.dtype), (
                    f"{self.op}: {shard.dtype} {shard.shape} is no shard of {layout}"
                )
        new = [
            wrap(Value(Operand(layout, None, made[0][k].device), tuple(made[lane][k].contiguous() for lane in lanes)))
            for k, (layout, lanes) in enumerate(zip(layouts, makers))
        ]
        return new[0] if isinstance(outs, Layout) else new

    def read(self, x: torch.Tensor) -> Any:
        return x.tolist() if not isinstance(x, ShardedTensor) else whole(x).tolist()

    def call(self, /, *operands: Any, **changes: Any) -> Any:
        return call_again(self.schema, (), self.bound, operands, changes)


class Stepwise:
    """An op that is run as others."""

    def __init__(self, schema: Schema, steps: Steps, outs: Any, layouts: list[Layout]) -> None:
        self.schema, self.fn, self.layouts = schema, steps.fn, layouts
        known = outs is not NotImplemented and not schema.is_view and not schema.written
        self.wanted = (
            [isinstance(t, torch.Tensor) and (t.shape, t.dtype, t.stride()) for t in results(outs)] if known else None
        )

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        schema = self.schema
        bound = schema.bind(args, kwargs)
        slots = schema.operands(bound)
        if not private.is_composite(schema.op):  # those may return an argument itself
            for i, value in zip(_tensors(slots), operands):
                slots[i] = slots[i] if isinstance(slots[i], ShardedTensor) else wrap(value)
        run = Run(schema, schema.with_operands(bound, slots), self.layouts[0].mesh)
        with on_behalf_of(schema.op, self.layouts, inside=True):
            result = self.fn(run, *slots)
            if self.wanted:
                roots = {value.root or value for value in operands}
                result = pack(
                    result,
                    (self.conform(run, x, want, roots) for x, want in zip(results(result), self.wanted, strict=True)),
                )
        return own_arguments(schema, args, kwargs, result)

    def conform(self, run: Run, x: Any, want: Any, roots: set[Value]) -> Any:
        """A result as torch would give it: of its dtype, with its strides, and aliasing nothing."""
        if not want or x is None:
            return x
        shape, dtype, stride = want
        assert x.shape == shape, f"{self.schema.op} gave shape {x.shape}, not {shape}"
        value = run.value(x if x.dtype == dtype else x.to(dtype))
        root = value.root or value
        turned = any(size > 1 and a != b for size, a, b in zip(shape, value.operand.stride, stride))
        if turned or root.link or value.layout.owners or root in roots:
            source, value = (
                value,
                values.blank(Operand(value.layout.fetched, stride, value.operand.device), value.shards[0]),
            )
            values.fill(value, values.read(source, value.layout))
            return wrap(value)
        new = Value(Operand(value.layout, stride, value.operand.device), value.shards)
        if done := values.known(value):
            values.remember(new, done)
        roots.add(root)
        return wrap(new)


class OnWhole:
    """The op itself on whole operands. Where that takes gathering them, it is the fallback."""

    def __init__(self, schema: Schema, bound: Kwargs, layouts: list[Layout]) -> None:
        self.schema, self.layouts, self.mesh = schema, layouts, layouts[0].mesh
        self.present = _tensors(schema.operands(bound))
        self.written = [self.present.index(i) for i in schema.writes(bound) if i in self.present]
        self.split = {layout.shape: layout.reduced for layout in reversed(layouts) if layout.split_axes}
        direct = [i for i, name in enumerate(schema.positional) if isinstance(bound[name], Operand)]
        self.positions = (
            direct if len(direct) == len(self.present) and not any(layout.axes for layout in layouts) else None
        )
        self.made: Operand | None = None  # its last result

    def shortcut(self, args: Args, kwargs: Kwargs) -> Any:
        """The same as calling it, with less to decide, on replicated operands."""
        positions, made, run = self.positions, self.made, quickest(self.schema.op, args, kwargs)
        if positions and self.written == [0] and self.schema.returned == ["self"]:
            return in_place(run, positions, self)
        if not positions or not made or self.written or len(self.schema.returned) != 1 or made.layout.dtype.is_complex:
            return self
        shape, stride = made.layout.shape, made.stride

        def quick(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
            if (local := with_shards(args, positions, operands)) is None:
                return self(args, kwargs, operands)
            result = run(*local, **kwargs)
            if type(result) is torch.Tensor and result.stride() == stride and result.shape == shape:
                return wrap(Value(made, (result,)))
            return self.wrapped(result)

        return quick

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        schema = self.schema
        if self.split:
            note_fallback(schema.op, self.layouts)
        slots = schema.operands(schema.bind(args, kwargs))
        local = list(slots)
        with on_behalf_of(schema.op, self.layouts, **{"asked": True} if self.split else {}):
            moved = {k: values.copy(operands[k], self.layouts[k].whole) for k in self.written if self.layouts[k].axes}
            for k, (i, value) in enumerate(zip(self.present, operands)):
                local[i] = values.read(moved.get(k, value), value.layout.whole)[0]
            result = call_again(schema, args, kwargs, local, {})
            for k in self.written:
                target, shard = slots[self.present[k]], local[self.present[k]]
                if shard.shape != self.layouts[k].shape:  # the op resized its `out`
                    if isinstance(target, ShardedTensor):
                        become(target, self.wrapped(shard))
                elif k in moved:
                    values.write(operands[k], moved[k])
                else:
                    values.wrote(operands[k])
        return own_arguments(schema, args, kwargs, None if all(schema.returned) else self.wrapped(result))

    def wrapped(self, result: Any) -> Any:
        if isinstance(result, (list, tuple)):
            return pack(result, map(self.wrapped, results(result)))
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
            return result
        if result.is_conj() or result.is_neg():
            result = torch.empty_like(result).copy_(result)
        value = Value(
            values.plain_operand(self.mesh, result.shape, result.stride(), result.dtype, result.device), (result,)
        )
        self.made = value.operand
        if self.split and (like := self.split.get(value.layout.shape)):
            value = values.copy(value, like.replace(dtype=result.dtype))
        return wrap(value)


def has_copies(args: Args, operands: list[Value]) -> bool:
    """Whether a `_foreach_` op has several items, and would work on a copy of a tensor that may alias another."""
    several = len(args[0]) > 1 and all(len(item) == len(args[0]) for item in args if type(item) is list)
    return several and any((value.root or value).link or value.operand.layout.owners for value in operands)


def item_by_item(schema: Schema, args: Args, kwargs: Kwargs, layouts: list[Layout]) -> None:
    """A `_foreach_` write in torch's order, so that each item sees what the earlier ones wrote."""
    bound = schema.bind(args, kwargs)
    lists = {name: item for name, item in bound.items() if type(item) is list or name == "scalars"}
    with on_behalf_of(schema.op, layouts, inside=True):
        for i in range(len(args[0])):
            one_args, one_kwargs = schema.unbind(bound | {name: item[i : i + 1] for name, item in lists.items()})
            schema.op(*one_args, **one_kwargs)


def as_strided(args: Args, kwargs: Kwargs, operands: list[Value]) -> torch.Tensor:
    _, size, stride, *rest = args
    storage = values.storage_of(operands[0])
    offset = operands[0].offset if not rest or rest[0] is None else rest[0]
    if storage.link and storage.link.base.layout.split_axes:
        note_fallback(torch.ops.aten.as_strided.default, [storage.link.base.layout], is_view=True)
    return wrap(values.strided_view(storage, size, stride, offset))


class Reshaping:
    """`squeeze_`, `t_`, `resize_` and their kin: the tensor becomes a view of what it was."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> torch.Tensor:
        x, name, value = args[0], self.schema.name, operands[0]
        if name in ("resize_", "resize_as_"):
            shape = tuple(args[1].shape if name == "resize_as_" else args[1])
            if isinstance(value, Plain):
                new = wrap(Plain(value.shards[0].resize_(shape), value.layout.mesh))
            else:
                new = _resized(x, shape, operands[-1].layout)
        elif self.schema.op is torch.ops.aten.set_.source_Tensor and isinstance(x, ShardedTensor):
            new = torch.ops.aten.alias(wrap(operands[1]))
        elif self.schema.functional and name != "set_":
            new = self.schema.functional(*args, **kwargs)
        else:
            raise ShardingError(
                f"{self.schema.op} works on raw storage, which a sharded tensor doesn't have. Use copy_, or hp.gather."
            )
        if isinstance(x, ShardedTensor):
            become(x, new)
        return x


def _resized(x: Any, shape: tuple[int, ...], like: Layout) -> Any:
    old, count = x._value, torch.Size(shape).numel()
    if shape == x.shape:
        return x
    if count <= x.numel() and x.is_contiguous():
        return x.view(-1)[:count].view(shape)
    layout = like.reduced if like.shape == shape else Layout.replicated(like.mesh, shape, x.dtype)
    new = wrap(values.blank(Operand(layout.replace(dtype=x.dtype), None, old.operand.device), old.shards[0]))
    if kept := min(count, x.numel()):
        new.view(-1)[:kept] = x.as_strided((kept,), (1,))
    return new
