"""The collectives of `shard_map`, with the signatures and meanings of `jax.lax`. Each takes a tree of tensors."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp import trees
from hp.errors import ShardingError, user_line
from hp.ops.factors import wrap_dim
from hp.runtime.context import requested, state
from hp.runtime.tensor import layout_or_none, wrap
from hp.runtime.value import Variation
from hp.transforms.shard_map import per_rank
from hp.transforms.shard_map.primitives import Primitive, Scope, varying

AxisName = str | Sequence[str]


def _resolve(name: str, axis_name: AxisName, tree: Any = None) -> tuple[Scope, tuple[str, ...]]:
    # A custom backward runs after the body has returned, so there the operand must say which mesh is meant.
    layouts = (layout for layout in map(layout_or_none, trees.leaves(tree)) if layout and layout.is_manual)
    scope = state.manual or next((Scope(layout.mesh, layout.manual_axes) for layout in layouts), None)
    if scope is None:
        raise ShardingError(
            f"hp.{name} works only inside hp.shard_map ({user_line()}). Under hp.shard, write the global computation "
            "in plain torch, or use hp.reshard."
        )
    axes = tuple(axis_name) if isinstance(axis_name, list | tuple) else (axis_name,)
    if not set(axes) <= set(scope.axes) or len(set(axes)) < len(axes):
        real = ", ".join(map(repr, scope.axes))
        has = "the mesh has" if scope.axes == scope.mesh.axis_names else "shard_map is manual over only"
        raise ShardingError(
            f"hp.{name} got the axis {axis_name!r} ({user_line()}), but {has} {real}. Name each at most once."
        )
    return scope, axes  # type: ignore[return-value]


def _each(name: str, tree: Any, axis_name: AxisName, fn: Callable[..., Any]) -> Any:
    """`fn(x, run, count)` for each leaf, where `run(x, **options)` is the primitive `name`."""
    scope, axes = _resolve(name, axis_name, tree)
    mesh = scope.mesh
    run = lambda x, **options: Primitive(name, scope, axes, **options)(varying(scope, x, axes))

    def one(x: Any) -> Any:
        if isinstance(x, numbers.Number) and name in ("psum", "pmax", "pmin"):
            return x * mesh.count(axes) if name == "psum" else x  # type: ignore[operator]
        return (
            None
            if x is None
            else fn(x if isinstance(x, torch.Tensor) else torch.tensor(x, device=mesh.device), run, mesh.count(axes))
        )

    return trees.tree_map(one, tree)


def _check_cut(name: str, x: torch.Tensor, dim: int, count: int, tiled: bool) -> None:
    if x.shape[dim] % count if tiled else x.shape[dim] != count:
        need = f"a multiple of {count}" if tiled else f"{count}, or pass tiled=True"
        raise ShardingError(
            f"hp.{name} can't cut dim {dim} of shape {tuple(x.shape)} into {count} shards of equal size "
            f"({user_line()}). Make that size {need}."
        )


def psum(x: Any, axis_name: AxisName) -> Any:
    """The sum over the ranks along an axis, on each of them.

    >>> total = hp.shard_map(hp.Mesh((4,), ("x",)), hp.P("x"), hp.P())(lambda x: hp.psum(x, "x"))
    >>> total(torch.arange(4)).tolist()
    [6]
    """
    return _each("psum", x, axis_name, lambda x, run, _: run(x.long() if x.dtype == torch.bool else x))


def pmean(x: Any, axis_name: AxisName) -> Any:
    """The mean over the ranks along an axis, on each of them.

    >>> mean = hp.shard_map(hp.Mesh((4,), ("x",)), hp.P("x"), hp.P())(lambda x: hp.pmean(x, "x"))
    >>> mean(torch.arange(4.0)).tolist()
    [1.5]
    """
    scope, axes = _resolve("pmean", axis_name, x)
    return trees.tree_map(lambda total: None if total is None else total / scope.mesh.count(axes), psum(x, axis_name))


def pmax(x: Any, axis_name: AxisName) -> Any:
    """The largest over the ranks along an axis, on each of them.

    >>> largest = hp.shard_map(hp.Mesh((4,), ("x",)), hp.P("x"), hp.P())(lambda x: hp.pmax(x, "x"))
    >>> largest(torch.arange(4)).tolist()
    [3]
    """
    return _each("pmax", x, axis_name, lambda x, run, _: run(x))


def pmin(x: Any, axis_name: AxisName) -> Any:
    """The smallest over the ranks along an axis, on each of them.

    >>> smallest = hp.shard_map(hp.Mesh((4,), ("x",)), hp.P("x"), hp.P())(lambda x: hp.pmin(x, "x"))
    >>> smallest(torch.arange(4)).tolist()
    [0]
    """
    return _each("pmin", x, axis_name, lambda x, run, _: run(x))


def all_gather(x: Any, axis_name: AxisName, axis: int = 0, tiled: bool = False) -> Any:
    """Every rank's value: stacked along a new dim at `axis`, or if `tiled`, joined along that dim.

    >>> rows = hp.shard_map(hp.Mesh((2,), ("x",)), hp.P("x"), hp.P())(lambda x: hp.all_gather(x, "x"))
    >>> rows(torch.arange(4)).tolist()
    [[0, 1], [2, 3]]
    """

    def one(x: torch.Tensor, run: Any, _: int) -> torch.Tensor:
        x = x if tiled else x.unsqueeze(axis)
        return run(x, join=range(x.ndim)[wrap_dim(axis, x.ndim)])

    return _each("all_gather", x, axis_name, one)


def psum_scatter(x: Any, axis_name: AxisName, scatter_dimension: int = 0, tiled: bool = False) -> Any:
    """The sum over ranks, of which each keeps its own index along a dim, or if `tiled`, its own block.

    >>> part = hp.shard_map(hp.Mesh((2,), ("x",)), hp.P("x"), hp.P("x"))(lambda x: hp.psum_scatter(x, "x", tiled=True))
    >>> part(torch.arange(4)).tolist()
    [2, 4]
    """

    def one(x: torch.Tensor, run: Any, count: int) -> torch.Tensor:
        _check_cut("psum_scatter", x, dim := wrap_dim(scatter_dimension, x.ndim), count, tiled)
        return run(x, cut=dim) if tiled else run(x, cut=dim).squeeze(dim)

    return _each("psum_scatter", x, axis_name, one)


def all_to_all(x: Any, axis_name: AxisName, split_axis: int, concat_axis: int, tiled: bool = False) -> Any:
    """Send piece i of `split_axis` to rank i, and put what arrives along `concat_axis`: a new dim, unless `tiled`.

    >>> @hp.shard_map(hp.Mesh((2,), ("x",)), hp.P("x"), hp.P("x"))
    ... def trade(x):
    ...     return hp.all_to_all(x, "x", 0, 0, tiled=True)
    >>> trade(torch.arange(4)).tolist()
    [0, 2, 1, 3]
    """

    def one(x: torch.Tensor, run: Any, count: int) -> torch.Tensor:
        split, concat = wrap_dim(split_axis, x.ndim), wrap_dim(concat_axis, x.ndim)
        _check_cut("all_to_all", x, split, count, tiled)
        pieces = x.unflatten(split, (count, x.shape[split] // count)) if tiled else x
        arrived = run(pieces.movedim(split, 0).unsqueeze(0), join=0, cut=1).squeeze(1).movedim(0, concat)
        return arrived.flatten(concat, concat + 1) if tiled else arrived

    return _each("all_to_all", x, axis_name, one)


def ppermute(x: Any, axis_name: AxisName, perm: Sequence[tuple[int, int]]) -> Any:
    """Send along each (sender, receiver) pair of `perm`. A rank that receives nothing gets zeros.

    >>> @hp.shard_map(hp.Mesh((3,), ("x",)), hp.P("x"), hp.P("x"))
    ... def shift(x):
    ...     return hp.ppermute(x, "x", [(0, 1), (1, 2)])
    >>> shift(torch.tensor([5, 6, 7])).tolist()
    [0, 5, 6]
    """
    scope, axes = _resolve("ppermute", axis_name, x)
    pairs, ranks = tuple((int(a), int(b)) for a, b in perm), range(scope.mesh.count(axes))
    for side, role in zip(zip(*pairs), ("sender", "receiver")):
        if len(set(side)) < len(side) or not set(side) <= set(ranks):
            raise ShardingError(
                f"hp.ppermute's perm {list(pairs)} repeats a {role} or names one that doesn't exist ({user_line()}). "
                f"Use each of 0 to {ranks[-1]} at most once as a {role}."
            )
    return _each("ppermute", x, axis_name, lambda x, run, _: run(x, pairs=pairs))


def axis_index(axis_name: AxisName) -> torch.Tensor:
    """This rank's index along an axis, as a 0-d int64 tensor. It can index a tensor, but Python can't read it.

    >>> ranks = hp.shard_map(hp.Mesh((3,), ("x",)), (), hp.P("x"))(lambda: hp.axis_index("x")[None])
    >>> ranks().tolist()
    [0, 1, 2]
    """
    scope, axes = _resolve("axis_index", axis_name)
    mesh = scope.mesh
    indices = (torch.full((), mesh.index(coords, axes), device=mesh.device) for coords in mesh.slots(scope.axes))
    variation = Variation(frozenset(axes), frozenset(axes))
    return requested("hp.axis_index", None, lambda: wrap(per_rank.make(mesh, scope.axes, list(indices), variation)))


def axis_size(axis_name: AxisName) -> int:
    """The number of ranks along an axis.

    >>> scaled = hp.shard_map(hp.Mesh((4,), ("x",)), hp.P(), hp.P())(lambda x: x * hp.axis_size("x"))
    >>> scaled(torch.ones(1)).tolist()
    [4.0]
    """
    scope, axes = _resolve("axis_size", axis_name)
    return scope.mesh.count(axes)
