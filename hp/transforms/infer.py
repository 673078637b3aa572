"""infer: the layouts that a function gives, without data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp import trees
from hp.compat import patches, private
from hp.errors import ShardingError
from hp.graph.tracer import Tracer
from hp.layout import Dim, Layout
from hp.ops import planner
from hp.ops.schema import schema_of
from hp.runtime import value as values
from hp.runtime.context import on_behalf_of, state
from hp.runtime.rng.generators import undrawn
from hp.runtime.tensor import ShardedTensor, layout_or_none
from hp.transforms.meta_device import OnMeshDevice


class Guesser(Tracer):
    """Makes up the numbers that Python reads from tensors, such as counts. Sizes that then vary depend on data."""

    name = "hp.infer"

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number, self.guessed = number, False
        self.device = torch.device("cpu")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with (
            super().active(),
            undrawn(),
            patches.constants_on_cpu(),
            OnMeshDevice(self) as mode,
        ):
            self.on_device = mode.on_device
            yield

    def device_of(self, real: torch.Tensor) -> torch.device:
        """A meta tensor stands for one on the mesh's device."""
        return self.device if real.is_meta else real.device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """On replicated operands no rule is needed, and a real kernel would refuse bad calls. Here a rule must."""
        schema = schema_of(op)
        if kwargs and kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": self.device}
        bound = schema.bind(args, kwargs or {})
        slots = schema.operands(bound)
        tensors = trees.tensors(slots)
        if tensors and all(isinstance(x, ShardedTensor) and not x._value.layout.axes for x in tensors):
            for x in tensors:
                self.adopted(x)  # a meta tensor's stand-in is on the same device as the others
            planner.check(op, schema.with_operands(bound, trees.map_tensors(lambda x: x._value.operand, slots)))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def guess(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.bool:
            raise self.needs_data("branches on a tensor's value")
        if isinstance(x, ShardedTensor):
            with private.below_autograd(), on_behalf_of("aten._local_scalar_dense.default", asked=True):
                values.read(self.value_of(x), x._value.layout.whole)
        self.guessed = True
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
            return trees.map_tensors(self.fake, op(*data))

    def stand_ins(self, tree: Any) -> Any:
        def one(leaf: Any) -> Any:
            if isinstance(leaf, Layout) and None in leaf.shape:
                raise ShardingError(f"{leaf} has a size that depends on data. Give a layout with the sizes known.")
            return self.blank(leaf) if isinstance(leaf, Layout) else leaf

        return trees.tree_map(one, tree)


def _run(fn: Callable[..., Any], args: Any, number: int) -> tuple[Any, bool]:
    tracer = Guesser(number)
    inputs = tracer.stand_ins(args)
    meshes = [layout.mesh for layout in map(layout_or_none, trees.leaves(inputs)) if layout]
    if meshes:
        tracer.device = meshes[0].device

    def layout(x: torch.Tensor) -> Layout | None:
        found = layout_or_none(x)
        return found.fetched if found else Layout.replicated(meshes[0], x.shape, x.dtype) if meshes else None

    with tracer.active(), state.set(allowed=None):
        return trees.map_tensors(layout, fn(*inputs)), tracer.guessed


def _common(a: Any, b: Any) -> Any:
    if not isinstance(a, Layout):
        return a if a == b else None
    unknown = lambda x, y: Dim([x.contiguous()[0]._replace(size=x.size if x.size == y.size else None)])
    return a.replace(dims=[x if x == y else unknown(x, y) for x, y in zip(a.dims, b.dims)])


def infer(fn: Callable[..., Any], *layouts: Any) -> Any:
    """The layouts of `fn`'s results, for arguments of these layouts. Needs no data and no process group.

    >>> mesh = hp.Mesh((512, 8), ("dp", "tp"), backend="abstract")
    >>> x, w = hp.Layout(mesh, (4096, 64), hp.P("dp")), hp.Layout(mesh, (64, 256), hp.P(None, "tp"))
    >>> hp.infer(lambda x, w: (x @ w).relu(), x, w)
    f32[4096@dp, 256@tp]

    The arguments are trees, in which anything but a Layout passes as it is. A size that depends on data is None.
    """
    first, guessed = _run(fn, layouts, 2)
    if not guessed:
        return first
    second, _ = _run(fn, layouts, 3)
    return trees.unflatten(
        first, [_common(a, b) for a, b in zip(trees.leaves(first), trees.leaves(second), strict=True)]
    )
