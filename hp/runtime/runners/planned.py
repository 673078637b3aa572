"""Carrying out a Plan: move the operands, run the kernel for each shard, wrap the results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Coords
from hp.ops.factors import Plan
from hp.ops.meta import Operand, dense_strides
from hp.ops.schema import Args, Kwargs, Schema, pack, results
from hp.runtime import value as values
from hp.runtime.context import on_behalf_of
from hp.runtime.record import note_fallback
from hp.runtime.rng import whole
from hp.runtime.runners.bindings import quickest
from hp.runtime.shards import Shards, neutral
from hp.runtime.tensor import wrap
from hp.runtime.value import Value


class Lane(NamedTuple):
    """One run of a kernel. Ranks that would compute the same thing share one."""

    coords: Coords
    slots: tuple[int, ...]  # the shard of each operand that it reads
    ins: Sequence[Any]
    outs: Sequence[Any]
    shapes: tuple[Any, ...]  # of its results
    idle: bool


def lanes_of(ins: Sequence[Any], outs: Sequence[Any], skip_empty: bool = False) -> tuple[list[Lane], list[list[int]]]:
    """The lanes, and for each result, the lane that makes each of its shards."""
    layouts = [layout for layout in (*ins, *outs) if layout]
    mesh = layouts[0].mesh
    axes = mesh.ordered(axis for layout in layouts for axis in layout.axes)
    lanes = []
    for coords in mesh.slots(axes):
        idle = skip_empty and any(
            dim.axes and not dim.length(coords) for layout in ins if layout for dim in layout.dims
        )
        slots = tuple(mesh.slot(coords, layout.axes) for layout in ins if layout)
        lanes.append(Lane(coords, slots, ins, outs, tuple(out and out.local_shape(coords) for out in outs), idle))
    return lanes, [[mesh.slot(coords, axes) for coords in mesh.slots(out.axes)] if out else [0] for out in outs]


class Here:
    """A kernel's first argument; see `hp.ops.factors.Here`."""

    __slots__ = ("coords", "ins", "outs", "shape", "_call")

    def __init__(self, lane: Lane, call: Any) -> None:
        self.coords, _, self.ins, self.outs, shapes, _ = lane
        self.shape, self._call = shapes[0] if shapes else (), call

    def call(self, /, *operands: Any, **changes: Any) -> Any:
        schema, args, kwargs = self._call
        return call_again(schema, args, kwargs, operands, changes)


def call_again(schema: Schema, args: Args, kwargs: Kwargs, operands: Sequence[Any], changes: Kwargs) -> Any:
    new_args, new_kwargs = schema.unbind(schema.with_operands(schema.bind(args, kwargs), operands) | changes)
    return schema.op(*new_args, **new_kwargs)


class Planned:
    """An op that makes new tensors, or writes to its operands, by a Plan."""

    def __init__(self, schema: Schema, bound: Kwargs, plan: Plan, outs: Any) -> None:
        self.schema, self.plan, self.run = schema, plan, private.fast(schema.op)
        slots = schema.operands(bound)
        self.present = [i for i, item in enumerate(slots) if isinstance(item, Operand)]
        self.absent = len(self.present) < len(slots)
        self.layouts = [slots[i].layout for i in self.present]
        self.targets = [plan.in_layouts[i] for i in self.present]
        self.moves = self.targets != self.layouts
        self.written = [self.present.index(i) for i in schema.writes(bound) if i in self.present]
        # Where the tensors sit among the arguments, if none is in a list or a keyword.
        direct = [i for i, name in enumerate(schema.positional) if isinstance(bound[name], Operand)]
        self.positions = direct if len(direct) == len(self.present) else None
        flat = results(outs) if schema.returned else []
        self.template = pack(outs, iter([None] * len(flat))) if flat else outs if outs == [] else None
        self.single = isinstance(outs, torch.Tensor)
        self.others = [None if isinstance(out, torch.Tensor) else out for out in flat]
        device = max((slots[i] for i in self.present), key=lambda operand: operand.device.type != "cpu").device
        self.operands: list[Any] = [
            layout and Operand(layout, out.stride(), device if schema.is_view else out.device)
            for layout, out in zip(plan.out_layouts, flat)
        ]
        self.offsets = [out.storage_offset() if layout else 0 for layout, out in zip(plan.out_layouts, flat)]
        self.lanes, self.makers = lanes_of(plan.in_layouts, plan.out_layouts, plan.skip_empty)
        if owners := self.written and self.targets[self.written[0]].owners:
            mine = lambda lane: all(lane.coords[axis] == index for axis, index in owners)
            self.lanes = [lane if mine(lane) else lane._replace(idle=True) for lane in self.lanes]
        self.static = bound  # a view's arguments, apart from its operand, are always these
        self.checked = False

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if self.written:
            return self.writing(args, kwargs, operands)
        return self.wrapped(self.compute(args, kwargs, self.fetch(operands)))

    def shortcut(self, args: Args, kwargs: Kwargs) -> Any:
        """The same as calling it, with less to decide, for the usual plan: one lane, one result and no moves."""
        lane, kernel, positions, slow = self.lanes[0], self.plan.kernel, self.positions, self.__call__
        if self.written == [0] and self.schema.returned == ["self"] and positions and len(self.lanes) == 1:
            if not (self.moves or self.plan.draws or lane.idle or kernel):
                return in_place(quickest(self.schema.op, args, kwargs), positions, slow)
        odd = self.moves or self.written or self.plan.draws or lane.idle or (kernel and self.absent)
        odd = odd or (not self.schema.is_view and any(o and _shows_strides(o) for o in self.operands))
        if (
            odd
            or len(self.lanes) > 1
            or not self.single
            or positions is None
            or self.operands[0].layout.dtype.is_complex
        ):
            return self
        schema, operand, offset, is_view = self.schema, self.operands[0], self.offsets[0], self.schema.is_view
        in_inference, run = torch.is_inference_mode_enabled, quickest(schema.op, args, kwargs)

        def quick(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
            if (local := with_shards(args, positions, operands)) is None:
                return slow(args, kwargs, operands)
            shard = (
                kernel(Here(lane, (schema, args, kwargs)), *[local[p] for p in positions])
                if kernel
                else run(*local, **kwargs)
            )
            return wrap(Value(operand, (shard,) if type(shard) is not list else tuple(shard)))

        def quick_view(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
            base = operands[0]
            if (base.root or base).link:
                return slow(args, kwargs, operands)
            try:
                shard = kernel(here, base.shards[0]) if kernel else run(base.shards[0], *args[1:], **kwargs)
            except RuntimeError:
                return slow(args, kwargs, operands)
            if type(shard) is list:
                shard = shard[0]
            if in_inference() or shard.is_neg():
                return slow(args, kwargs, operands)
            view = Value(operand, (shard,))
            view.root, view.offset = base.root or base, base.offset + offset
            return wrap(view)

        here = Here(lane, (schema, (), self.static))
        return quick_view if is_view else quick

    def fetch(self, operands: list[Value]) -> list[Shards]:
        if not self.moves and not any((value.root or value).link for value in operands):
            return [value.shards for value in operands]
        with on_behalf_of(self.schema.op, self.layouts):
            moved: dict[Any, Shards] = {}  # `x * x` moves x once
            for pair in zip(operands, self.targets):
                if pair not in moved:
                    moved[pair] = values.read(*pair)
            return [moved[pair] for pair in zip(operands, self.targets)]

    def compute(self, args: Args, kwargs: Kwargs, shards: list[Shards]) -> list[Any]:
        """Each lane's results."""
        if self.plan.draws:
            return whole.draw(self, args, kwargs, shards)
        if len(self.lanes) == 1:
            lane = self.lanes[0]
            made = [self.on_lane(lane, args, kwargs, [s[i] for s, i in zip(shards, lane.slots)])]
        else:
            ins = [[s[i] for s, i in zip(shards, lane.slots)] for lane in self.lanes]
            for k in self.written:  # replicas are stored once, and so must be written once
                seen = set()
                for lane, mine in zip(self.lanes, ins):
                    if not lane.idle:
                        mine[k] = mine[k].clone() if lane.slots[k] in seen else mine[k]
                        seen.add(lane.slots[k])
            made = [self.on_lane(lane, args, kwargs, mine) for lane, mine in zip(self.lanes, ins)]
        if not self.checked:
            self.check(made)
        return made

    def on_lane(self, lane: Lane, args: Args, kwargs: Kwargs, shards: list[Any]) -> Any:
        if lane.idle:
            return None if self.written and all(self.schema.returned) else self.nothing(lane, shards[0])
        kernel = self.plan.kernel
        if kernel is None and self.positions is not None:
            local = list(args)
            for position, shard in zip(self.positions, shards):
                local[position] = shard
            return self.run(*local, **kwargs)
        if self.absent:
            filled = self.schema.operands(self.schema.bind(args, kwargs))
            for i, shard in zip(self.present, shards):
                filled[i] = shard
            shards = filled
        here = Here(lane, (self.schema, args, kwargs))
        return kernel(here, *shards) if kernel else here.call(*shards)

    def nothing(self, lane: Lane, like: torch.Tensor) -> list[Any]:
        def filler(operand: Operand, shape: tuple[int, ...]) -> torch.Tensor:
            layout = operand.layout
            shard = like.new_empty_strided(
                shape, dense_strides(shape, operand.order), dtype=layout.dtype, device=operand.device
            )
            return shard.fill_(neutral(layout.pending[0][1] if layout.pending else "sum", layout.dtype))

        return [filler(o, shape) if o else other for o, shape, other in zip(self.operands, lane.shapes, self.others)]

    def check(self, made: list[Any]) -> None:
        """The first run of a plan shows whether its rule fits the kernel."""
        for lane, result in zip(self.lanes, made):
            for operand, shape, shard in zip(self.operands, lane.shapes, results(result) if not lane.idle else []):
                if operand and shard is not None and (shard.shape != shape or shard.dtype != operand.layout.dtype):
                    raise ShardingError(
                        f"{self.schema.op} on {', '.join(map(str, self.targets))} should give {operand.layout}, whose "
                        f"shard has shape {shape}, but its kernel made {shard.dtype} of shape {tuple(shard.shape)}. "
                        "Its rule or its fake kernel is wrong."
                    )
        self.checked = True

    def values(self, made: list[Any]) -> list[Any]:
        made = [results(result) for result in made]
        return [
            Value(operand, tuple([made[lane][k] for lane in makers]))
            if operand and made[0][k] is not None
            else made[0][k]
            for k, (operand, makers) in enumerate(zip(self.operands, self.makers))
        ]

    def wrapped(self, made: list[Any]) -> Any:
        if self.single and len(made) == 1 and isinstance(made[0], torch.Tensor):
            return wrap(_as_declared(Value(self.operands[0], (made[0],))))
        return (
            pack(self.template, (wrap(_as_declared(v)) if isinstance(v, Value) else v for v in self.values(made)))
            if self.operands
            else self.template
        )

    def writing(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        with on_behalf_of(self.schema.op, self.layouts):
            # An operand that has to move is written as a copy, which is then moved back.
            moved = {
                k: values.copy(operands[k], self.targets[k])
                for k in self.written
                if self.targets[k] is not self.layouts[k]
            }
            made = self.compute(args, kwargs, self.fetch([moved.get(k, value) for k, value in enumerate(operands)]))
            for k in self.written:
                values.write(operands[k], moved[k]) if k in moved else values.wrote(operands[k])
        returned = self.schema.returned
        if returned == ["self"]:
            return args[0]
        return own_arguments(self.schema, args, kwargs, None if all(returned) else self.wrapped(made))


def _shows_strides(operand: Operand) -> bool:
    """Ops run on a replicated tensor's shard as it is, so its strides decide their results' and the order of draws."""
    return not operand.layout.axes and len(operand.stride) > 1


def _as_declared(new: Value) -> Value:
    """A kernel takes its result's strides from its operands' shards, which need not lie as plain tensors would."""
    operand, shard = new.operand, new.shards[0]
    if _shows_strides(operand) and any(
        n > 1 and a != b for n, a, b in zip(shard.shape, shard.stride(), operand.stride)
    ):
        if shard.numel() and not values.overlaps(operand):
            new.shards = (shard.new_empty_strided(shard.shape, operand.stride).copy_(shard),)
    return new


def with_shards(args: Args, positions: list[int], operands: list[Value]) -> list[Any] | None:
    """The arguments with each tensor's one shard in its place; None if a mirror is among them, which may be stale."""
    local = list(args)
    for position, value in zip(positions, operands):
        if (value.root or value).link:
            return None
        local[position] = value.shards[0]
    return local


def in_place(run: Any, positions: list[int], slow: Any) -> Any:
    """The quick way to run an op that writes to its first operand, on one shard of each."""

    def quick(args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        if (local := with_shards(args, positions, operands)) is None:
            return slow(args, kwargs, operands)
        run(*local, **kwargs)
        (operands[0].root or operands[0]).writes += 1
        return args[0]

    return quick


def own_arguments(schema: Schema, args: Args, kwargs: Kwargs, result: Any) -> Any:
    """`result`, but with the caller's own tensor wherever the op returns an argument that it wrote."""
    if not any(schema.returned):
        return result if schema.returned else None
    bound, count = schema.bind(args, kwargs), len(schema.returned)
    items = [bound[name] if name else result[k] for k, name in enumerate(schema.returned)]
    return items[0] if count == 1 else tuple(items)


def view_again(op: Any, rest: Args, kwargs: Kwargs, k: int, base: Value) -> Value:
    """Result `k` of a view op, on another base."""
    with private.below_autograd():
        return results(op(wrap(base), *rest, **kwargs))[k]._value


def _path(view: Value, parent: Value, view_op: Callable[[Value], Value]) -> Any:
    """The view ops that lead from a mirror to `view`."""
    root: Any = view.root
    if view.operand is root.operand and view.offset == root.offset:
        return ()
    before = () if parent is root else parent.path
    return None if before is None else (*before, view_op)


class Viewing(Planned):
    """An op whose results are views of its first operand."""

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        base = operands[0]
        if torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), private.below_autograd():  # a view of a normal tensor is a normal tensor
                return self(args, kwargs, operands)
        if self.plan.by_gathering:
            note_fallback(self.schema.op, self.layouts, is_view=True)
        source = values.mirror(base, self.targets[0]) if self.moves else base
        try:
            made = self.compute(args, kwargs, [source.shards])
        except RuntimeError:  # a kernel gave the shards other strides than plain torch's, which this view can't take
            source = values.mirror(base, self.targets[0])
            made = self.compute(args, kwargs, [source.shards])
        views = []
        for k, (view, offset) in enumerate(zip(self.values(made), self.offsets)):
            view.root, view.offset = source.root or source, base.offset + offset
            if view.root.link:
                view.path = _path(view, source, functools.partial(view_again, self.schema.op, args[1:], kwargs, k))
            views.append(wrap(view))
            if view.shards[0].is_conj():
                private.set_conj(views[-1], True)
            if view.shards[0].is_neg():
                private.set_neg(views[-1], True)
        return views[0] if self.single else views
