"""Ops whose operands are on several meshes. Two kinds have a meaning, and any other is an error.

An op on lists, as optimizers and gradient clipping use, runs once for each mesh's items. And a 0-d tensor, such as a
norm or a loss, is whole on every rank, so it can cross to the mesh of the other operands.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError
from hp.layout import Layout, Mesh
from hp.ops.schema import Args, Kwargs, Schema, results
from hp.runtime import aliasing
from hp.runtime.context import on_behalf_of
from hp.runtime.reshard import Request, move
from hp.runtime.runners.call import Run
from hp.runtime.tensor import ShardedTensor, layout_or_none, wrap
from hp.runtime.value import Plain, Value

_ON_LISTS = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_REQUEST = Request("a gradient's way back to its mesh")


def is_on_lists(schema: Schema) -> bool:
    return schema.name.startswith(_ON_LISTS)


def across(schema: Schema, args: Args, kwargs: Kwargs) -> Run:
    """How to run a call that has operands on several meshes."""
    bound = schema.bind(args, kwargs)
    if is_on_lists(schema) and len(groups := _items_by_mesh(bound)) > 1:
        return functools.partial(by_groups, schema, groups)
    operands = schema.operands(bound)
    fixed = _layouts([operands[i] for i in schema.writes(bound)])
    fixed += [layout for layout in _layouts(operands) if layout.ndim or layout.is_manual]
    home = (fixed or _layouts(operands))[0]
    if other := next((layout for layout in fixed if layout.mesh is not home.mesh), None):
        raise ShardingError(
            f"{schema.op} got tensors of two meshes: {home} on {home.mesh}, and {other} on {other.mesh}. "
            "Bring one across with hp.distribute(hp.gather(x), mesh, spec)."
        )
    return functools.partial(_on_one_mesh, schema, home.mesh)


def _layouts(items: Any) -> list[Layout]:
    return [layout for layout in map(layout_or_none, items) if layout]


def lists_among(bound: Kwargs) -> Kwargs:
    """The arguments with an entry an item. An optimizer leaves the lists that it doesn't need empty."""
    return {name: value for name, value in bound.items() if isinstance(value, list | tuple) and value}


def _items_by_mesh(bound: Kwargs) -> list[list[int]]:
    """Positions in the lists, grouped by the mesh of their tensors. Plain ones are a group of their own."""
    lists = lists_among(bound).values()
    if len(counts := set(map(len, lists))) > 1:
        raise RuntimeError(f"Tensor lists must have the same number of tensors, got {sorted(counts)}")
    groups: dict[Mesh | None, list[int]] = {}
    for i, item in enumerate(zip(*lists)):
        largest = max(_layouts(item), key=lambda layout: layout.ndim, default=None)
        groups.setdefault(largest.mesh if largest else None, []).append(i)
    return list(groups.values())


def by_groups(schema: Schema, groups: list[list[int]], args: Args, kwargs: Kwargs, _: Any = None) -> Any:
    """An op on lists, once for each group of positions."""
    bound, made = schema.bind(args, kwargs), dict[int, Any]()
    for group in groups:
        part: Kwargs = {name: [items[i] for i in group] for name, items in lists_among(bound).items()}
        if isinstance(bound.get("scalars"), torch.Tensor):  # a number for each item
            part["scalars"] = torch.stack([bound["scalars"][i] for i in group])
        made.update(zip(group, results(schema.call(bound | part) or [])))
    return [made[i] for i in sorted(made)] or None


def _on_one_mesh(schema: Schema, mesh: Mesh, args: Args, kwargs: Kwargs, _: list[Value]) -> Any:
    bound = schema.bind(args, kwargs)
    with on_behalf_of(schema.op):
        operands = [_crossed(x, mesh) for x in schema.operands(bound)]
    return schema.call(bound, operands)


def _crossed(x: Any, mesh: Mesh) -> Any:
    if not isinstance(x, ShardedTensor) or x._value.layout.mesh is mesh:
        return x
    layout = x._value.layout
    if x.requires_grad and torch.is_grad_enabled() and not private.has_hook(x, "returns_to_mesh"):
        x.register_hook(_way_back(layout.mesh))
    return wrap(Plain(aliasing.copy(x._value, layout.whole).shards[0], mesh))


def _way_back(mesh: Mesh) -> Callable[[Any], Any]:
    """A hook for a tensor that has crossed from `mesh`: its gradient is made on the other mesh."""

    def hook(grad: torch.Tensor | None) -> torch.Tensor | None:
        layout = layout_or_none(grad)
        if grad is None or layout is None or layout.mesh is mesh:
            return None
        return move(move(grad, None, _REQUEST), Layout.replicated(mesh, (), grad.dtype), _REQUEST)

    vars(hook).update(returns_to_mesh=True, __torch_unserializable__=True)
    return hook
