"""Ops whose results are views, and ops that make a tensor a view of what it was."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout
from hp.ops.factors import Here
from hp.ops.operand import Operand
from hp.ops.schema import Args, Kwargs, Schema, results
from hp.runtime import aliasing
from hp.runtime.record import note_fallback
from hp.runtime.runners.planned import Planned
from hp.runtime.runners.quick import Finish
from hp.runtime.tensor import ShardedTensor, become, wrap, wrap_signed
from hp.runtime.value import Plain, Value, View, ViewOp, blank


class Viewing(Planned):
    """An op whose results are views of its first operand, or of a mirror of it if the plan moves it."""

    def __call__(self, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
        base, call = operands[0], self.call
        if torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), private.below_autograd():  # a view of a normal tensor is a normal tensor
                return self(args, kwargs, operands)
        if self.plan.by_gathering:
            note_fallback(call.op, call.layouts, is_view=True)
        source = base if self.targets == call.layouts else aliasing.mirror(base, self.targets[0])
        try:
            made = self.compute(args, kwargs, [source.shards])
        except (RuntimeError, ValueError):  # the shards' strides are not plain torch's, and this view can't take them
            source = aliasing.mirror(base, self.targets[0])
            made = self.compute(args, kwargs, [source.shards])
        views = []
        for k, ((operand, offset, _), makers) in enumerate(zip(self.results, self.makers)):
            view = View(
                operand, tuple([made[lane][k] for lane in makers]), _start(base, operand) + offset, source.memory
            )
            if source.memory.link:
                view.path = _path(view, source, functools.partial(view_again, call.op, args[1:], kwargs, k))
            views.append(wrap_signed(view))
        return views[0] if self.nesting is None else views

    def ghosts(self, like: torch.Tensor) -> list[Any]:
        """With their lazy signs, by which torch chooses the next ops."""
        made = super().ghosts(like)
        for has_it, op in (
            (like.is_conj(), torch.ops.aten._conj.default),
            (like.is_neg(), torch.ops.aten._neg_view.default),
        ):
            if has_it != (self.call.op is op):
                made = list(map(op, made))
        return made

    def own_kernel(self) -> Callable[..., Any]:
        """A view's other arguments are the same in every call, so one `Here` serves."""
        kernel, here = self.plan.kernel, Here(self.lanes[0], self.call.schema, (), self.call.bound)
        assert kernel
        return lambda shard, *_, **__: kernel(here, shard)

    def finisher(self) -> Finish | None:
        (operand, offset, _), in_inference = self.results[0], torch.is_inference_mode_enabled
        if operand.layout.dtype is not self.call.layouts[0].dtype:
            return None

        def finish(shard: Any, args: Args, kwargs: Kwargs, operands: list[Value]) -> Any:
            if type(shard) is list or in_inference() or shard.is_neg():
                return self(args, kwargs, operands)
            return wrap(View(operand, (shard,), operands[0].offset + offset, operands[0].memory))

        return finish


def _start(base: Value, view: Operand) -> int:
    """The base's offset, in elements of the view's dtype."""
    return base.offset * base.layout.dtype.itemsize // view.layout.dtype.itemsize


def view_again(op: Any, rest: Args, kwargs: Kwargs, k: int, base: Value) -> Value:
    """Result `k` of a view op, on another base."""
    with private.below_autograd():
        return results(op(wrap(base), *rest, **kwargs))[k]._value


def _path(view: View, parent: Value, view_op: ViewOp) -> tuple[ViewOp, ...] | None:
    """The view ops that lead from a mirror to `view`."""
    if view.operand is view.memory.operand and view.offset == view.memory.offset:
        return ()
    before = parent.path if isinstance(parent, View) else ()
    return None if before is None else (*before, view_op)


def as_strided(args: Args, kwargs: Kwargs, operands: list[Value]) -> torch.Tensor:
    _, size, stride, *rest = args
    storage = aliasing.storage_of(operands[0])
    offset = operands[0].offset if not rest or rest[0] is None else rest[0]
    if (link := storage.memory.link) and link.base.layout.split_axes:
        note_fallback(torch.ops.aten.as_strided.default, [link.base.layout], is_view=True)
    return wrap(aliasing.strided_view(storage, size, stride, offset))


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
    new = wrap(blank(Operand(layout.replace(dtype=x.dtype), None, old.operand.device), old.shards[0]))
    if kept := min(count, x.numel()):
        new.view(-1)[:kept] = x.as_strided((kept,), (1,))
    return new
