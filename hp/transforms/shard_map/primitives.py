"""shard_map's primitives. Each is one step with a known transpose, so one autograd.Function serves them all."""

import dataclasses
from typing import Any

import torch

from hp.layout import Dim, Layout, Mesh
from hp.layout.layout import VARYING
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
class Primitive:
    name: str
    mesh: Mesh
    axes: tuple[str, ...] = ()
    cut: int | None = None  # the dim that it cuts among the ranks
    join: int | None = None  # the dim along which it joins theirs
    pairs: tuple[tuple[int, int], ...] = ()
    layout: Layout | None = None  # for "enter" and "leave": the global one

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        with state.set(manual=None):  # the body's own handling of torch calls is not for these
            if self.name == "enter":
                x = move(x, self.layout, _REQUEST)
            elif not is_manual(x):
                x = enter_replicated(self.mesh, x)
            return _Apply.apply(x, self)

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
        mesh = self.mesh
        if self.name == "enter":
            axes = frozenset(layout.axes)
            return per_rank.make(
                mesh, per_rank.for_each_rank(layout, aliasing.read(value, layout)), Variation(axes, axes)
            )
        shards = tuple(value.shards[mesh.slot(coords, mesh.axis_names)].clone() for coords in mesh.slots(layout.axes))
        return Value(value.operand.moved(layout), shards)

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
        if self.name == "vary":
            shards: Any = value.shards
        elif mesh.count(self.axes) == 1:
            shards = [
                torch.zeros_like(s) if self.name == "ppermute" and not self.pairs else s.clone() for s in value.shards
            ]
        else:
            hop = self._hop(value.layout)
            shards = per_rank.for_each_rank(hop.target, run_hop(hop, value, hop.source, hop.target, ()).shards)
        return per_rank.make(mesh, shards, Variation(varies, differs))

    def _hop(self, local: Layout) -> Hop:
        """The collective as a move of the tensor that the ranks' values make up."""
        mesh, axes, name = self.mesh, self.axes, self.name
        if name == "ppermute":
            return Hop("permute", axes, local, local, self.pairs)
        others = {axis: VARYING for axis in mesh.axis_names if axis not in axes}
        source = target = local.replace(pending=others)
        if self.join is not None:
            size = local.shape[self.join] * mesh.count(axes)
            source, target = (
                source.with_dim(self.join, Dim.chunked(mesh, size, axes)),
                target.with_dim(self.join, Dim.whole(size)),
            )
        if self.cut is not None:
            target = target.with_dim(self.cut, Dim.chunked(mesh, target.shape[self.cut], axes))
        if name in _REDUCTIONS:
            source = source.replace(pending=others | dict.fromkeys(axes, _REDUCTIONS[name]))
            name = "all_reduce" if self.cut is None else "reduce_scatter"
        return Hop(name, axes, source, target)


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


def enter_replicated(mesh: Mesh, x: torch.Tensor) -> torch.Tensor:
    return Primitive("enter", mesh, layout=Layout.replicated(mesh, x.shape, x.dtype))(x)


def variation_of(x: torch.Tensor) -> Variation:
    inner = unwrap(x)[0]
    return inner._value.memory.variation if isinstance(inner, ShardedTensor) else Variation()


def varying(mesh: Mesh, x: torch.Tensor, axes: Any) -> torch.Tensor:
    """`x`, counted as varying along `axes`. Where it did not, its gradient will be summed along them."""
    missing = mesh.ordered(set(axes) - variation_of(x).varies)
    return Primitive("vary", mesh, missing)(x) if missing else x
