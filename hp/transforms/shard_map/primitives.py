"""shard_map's primitives. Each is one step with a known transpose, so one autograd.Function serves them all."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from hp.layout import Dim, Layout, Mesh
from hp.layout.moves import Hop
from hp.runtime import aliasing
from hp.runtime.context import requested, state
from hp.runtime.hops import run_hop
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import ShardedTensor, layout_or_none, unwrap, value_of, wrap
from hp.runtime.value import Value, Variation
from hp.transforms.shard_map import per_rank

_REQUEST = Request("hp.shard_map")
_TRANSPOSES = {"psum": "vary", "vary": "psum", "all_gather": "psum_scatter", "psum_scatter": "all_gather"}
_REDUCTIONS = {"psum": "sum", "pmax": "max", "pmin": "min", "psum_scatter": "sum"}


@dataclasses.dataclass(frozen=True)
class Scope:
    """A mesh, and those of its axes that are manual in a body."""

    mesh: Mesh
    axes: tuple[str, ...]

    def without(self, axes: Collection[str]) -> "Scope":
        return Scope(self.mesh, tuple(axis for axis in self.axes if axis not in axes))

    def holds(self, x: Any) -> bool:
        layout = layout_or_none(x)
        return set(self.axes) <= set(layout.manual_axes if layout else ())


@dataclasses.dataclass(frozen=True)
class Primitive:
    name: str
    scope: Scope  # for "enter" and "leave": the inner one
    axes: tuple[str, ...] = ()  # for those two: the axes that are manual only inside
    cut: int | None = None  # the dim that it cuts among the ranks
    join: int | None = None  # the dim along which it joins theirs
    pairs: tuple[tuple[int, int], ...] = ()
    layout: Layout | None = None  # for "enter" and "leave": how `axes` split the outer tensor

    @property
    def mesh(self) -> Mesh:
        return self.scope.mesh

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        with state.set(manual=None):  # the body's own handling of torch calls is not for these
            if self.name != "enter":
                return _Apply.apply(enter_replicated(self.scope, x), self)
            x = enter_replicated(outer := self.scope.without(self.axes), x)
            home = now.home if (now := layout_or_none(x)) and now.home and now.home.axis not in self.axes else None
            target = self._joined(self._inner_dims(x)).at(home).manual_over(outer.axes)
            return _Apply.apply(move(x, target, _REQUEST), self)

    def _inner_dims(self, x: torch.Tensor) -> list[Dim]:
        """Those of a rank's part of `x`, which keeps its splits over the axes that stay automatic."""
        assert self.layout
        now = layout_or_none(x)
        dims = []
        for d, manual in enumerate(self.layout.dims):
            rest = now.dims[d].without(self.axes) if now else Dim.whole(manual.size)
            if manual.axes:
                rest = Dim.of(Dim.chunked(self.mesh, manual.longest, rest.axes if len(manual) == 1 else ()))
            dims.append(rest)
        return dims

    def _joined(self, inner: Sequence[Dim]) -> Layout:
        """The outer tensor's layout, where each rank's part has these dims."""
        assert self.layout
        return self.layout.replace(dims=map(_around, self.layout.dims, inner))

    def transposed(self) -> "Primitive":
        if self.layout:
            return dataclasses.replace(
                self, name="leave" if self.name == "enter" else "enter", layout=self.layout.reduced
            )
        pairs = tuple((b, a) for a, b in self.pairs)
        return dataclasses.replace(
            self, name=_TRANSPOSES.get(self.name, self.name), cut=self.join, join=self.cut, pairs=pairs
        )

    def batched(self, size: int) -> "Primitive":
        """The same for operands with one more dim in front."""
        layout = self.layout and self.layout.replace(dims=[Dim.whole(size), *self.layout.dims])
        cut, join = (None if d is None else d + 1 for d in (self.cut, self.join))
        return dataclasses.replace(self, cut=cut, join=join, layout=layout)

    def run(self, value: Value) -> torch.Tensor:
        return wrap(self._cross(value, self.layout) if self.layout else self._collective(value))

    def _cross(self, value: Value, layout: Layout) -> Value:
        mesh, old = self.mesh, value.memory.variation
        if self.name == "enter":
            splitting = frozenset(layout.axes)
            inner = Layout.of(mesh, map(_inside, layout.dims, value.layout.dims), layout.dtype, home=value.layout.home)
            arrived = (
                aliasing.copy(value, value.layout).shards if _is_planned(inner) else aliasing.read(value, value.layout)
            )
            return self._made(inner, value, value.layout, arrived, old.union(Variation(splitting, splitting)))
        value = _settled(value, whole=[d for d, manual in enumerate(layout.dims) if len(manual) > 1])
        outer = self._joined(value.layout.dims).at(value.layout.home).manual_over(self.scope.without(self.axes).axes)
        first = dict.fromkeys(self.axes, 0)
        shards = tuple(value.shards[mesh.slot(first | at, value.layout.axes)].clone() for at in mesh.slots(outer.axes))
        new = Value(value.operand.moved(outer), shards)
        new.memory.vary(Variation(old.varies - set(self.axes), old.differs - set(self.axes)))
        return new

    def _made(self, inner: Layout, like: Value, held: Layout, shards: Any, variation: Variation) -> Value:
        """A value of the body that lies as `inner` on the other axes, from shards of the layout `held`."""
        layout = inner.manual_over(self.scope.axes)
        shards = per_rank.for_each_rank(held, shards, layout.axes)
        if not _is_planned(inner):
            return per_rank.make(self.mesh, self.scope.axes, shards, variation)
        new = Value(like.operand.moved(layout), tuple(shards))
        new.memory.vary(variation)
        return new

    def _collective(self, value: Value) -> Value:
        mesh, axes, old = self.mesh, frozenset(self.axes), value.memory.variation
        # all_gather's result is the same on every rank. Autograd still counts it as varying, so that its
        # transpose is one reduce_scatter.
        alike = self.name in ("psum", "pmax", "pmin")
        varies = old.varies - axes if alike else old.varies | axes
        differs = (
            old.differs
            if self.name == "vary"
            else old.differs - axes
            if alike or self.name == "all_gather"
            else old.differs | axes
        )
        variation = Variation(varies, differs)
        if self.name == "vary":
            aliasing.refresh(value)
            new = Value(value.operand, value.shards)
            new.memory.vary(variation)
            return new
        value = _settled(value, whole=[] if self.cut is None else [self.cut])
        if mesh.count(self.axes) == 1:
            is_lost = self.name == "ppermute" and not self.pairs
            shards = [torch.zeros_like(shard) if is_lost else shard.clone() for shard in value.shards]
            return self._made(value.layout.automatic, value, value.layout, shards, variation)
        hop = self._hop(value.layout)
        inner = hop.target.automatic
        if self.cut is not None:
            inner = inner.with_dim(self.cut, Dim.whole(inner.dims[self.cut].longest))
        arrived = run_hop(hop, value, hop.source, hop.target, value.operand.order if _is_planned(inner) else ())
        return self._made(inner, value, hop.target, arrived.shards, variation)

    def _hop(self, local: Layout) -> Hop:
        """The collective as a move of the tensor that the ranks' values make up."""
        mesh, axes, name = self.mesh, self.axes, self.name
        if name == "ppermute":
            return Hop("permute", axes, local, local, self.pairs)
        source = target = local.automatic.manual_over(self.scope.without(axes).axes)
        if self.join is not None:
            count, own = mesh.count(axes), local.dims[self.join]
            source = source.with_dim(self.join, Dim.flatten([Dim.chunked(mesh, count, axes), own]))
            target = target.with_dim(self.join, Dim.flatten([Dim.whole(count), own]))
        if self.cut is not None:
            target = target.with_dim(self.cut, Dim.chunked(mesh, target.shape[self.cut], axes))
        if name in _REDUCTIONS:
            source = source.replace(pending=dict(source.pending) | dict.fromkeys(axes, _REDUCTIONS[name]))
            name = "all_reduce" if self.cut is None else "reduce_scatter"
        return Hop(name, axes, source, target)


def _is_planned(inner: Layout) -> bool:
    """Whether ops on such a value go by rules, which expect the strides that plain torch would give it."""
    return bool(inner.axes or inner.home)


def _around(manual: Dim, inner: Dim) -> Dim:
    """A dim that is cut as `manual` is, where each part is then split as `inner` is."""
    if not manual.axes or not inner.axes:
        return manual if manual.axes else inner
    (factor,) = manual
    return Dim.flatten([Dim([factor._replace(size=math.prod(factor.counts))]), inner])


def _inside(manual: Dim, both: Dim) -> Dim:
    """The reverse."""
    if not manual.axes or both.axes == manual.axes:
        return Dim.whole(manual.longest) if manual.axes else both
    parts: Any = both.unflatten([math.prod(manual.counts), manual.longest])
    return parts[1]


def _settled(value: Value, whole: Sequence[int]) -> Value:
    """With nothing pending on the automatic axes, and with none of them splitting the dims `whole`."""
    layout = value.layout.reduced
    for d in whole:
        layout = layout.with_dim(d, Dim.whole(layout.shape[d]))
    aliasing.refresh(value)
    return value if layout is value.layout else aliasing.copy(value, layout)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(x: Any, primitive: Primitive) -> torch.Tensor:
        aliases = primitive.name in ("enter", "vary")
        return requested(f"hp.{primitive.name}", x, lambda: primitive.run(value_of(x)), aliases=aliases)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, ctx.primitive = inputs
        if ctx.primitive.name in ("pmax", "pmin"):
            ctx.save_for_backward(x, output)
            ctx.save_for_forward(x, output)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.primitive.name in ("pmax", "pmin"):
            return dataclasses.replace(ctx.primitive, name="vary")(grad) * _shares(ctx), None
        return ctx.primitive.transposed()(grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: Any) -> torch.Tensor:
        if ctx.primitive.name in ("pmax", "pmin"):
            return dataclasses.replace(ctx.primitive, name="psum")(tangent * _shares(ctx))
        return ctx.primitive(tangent)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: torch.Tensor, primitive: Primitive) -> Any:
        return primitive.batched(info.batch_size)(x.movedim(in_dims[0], 0)), 0


def _shares(ctx: Any) -> torch.Tensor:
    """The ranks that hold an extreme share its gradient equally, as in `torch.amax`."""
    x, extreme = ctx.saved_tensors
    holds = (x == extreme).to(x.dtype)
    return holds / dataclasses.replace(ctx.primitive, name="psum")(holds)


def is_manual(x: Any) -> bool:
    layout = layout_or_none(x)
    return layout is not None and layout.is_manual


def enter_replicated(scope: Scope, x: torch.Tensor) -> torch.Tensor:
    """`x` as a value of this scope, the same along the axes that it was not manual over."""
    if scope.holds(x):
        return x
    missing = scope.without(layout.manual_axes if (layout := layout_or_none(x)) else ()).axes
    return Primitive("enter", scope, missing, layout=Layout.replicated(scope.mesh, x.shape, x.dtype))(x)


def variation_of(x: torch.Tensor) -> Variation:
    inner = unwrap(x)[0]
    return inner._value.memory.variation if isinstance(inner, ShardedTensor) else Variation()


def varying(scope: Scope, x: torch.Tensor, axes: Any) -> torch.Tensor:
    """`x`, counted as varying along `axes`. Where it did not, its gradient will be summed along them."""
    missing = scope.mesh.ordered(set(axes) - variation_of(x).varies)
    return Primitive("vary", scope, missing)(x) if missing else x
